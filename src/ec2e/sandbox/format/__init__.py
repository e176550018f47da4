"""What travels, under which names, and how it is packed and unpacked. Both sides use it."""
