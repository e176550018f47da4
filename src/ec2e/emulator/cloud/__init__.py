"""The emulated AWS: moto, made to behave as AWS does where that matters, in a process of its own."""
