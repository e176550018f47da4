"""What is done around the daemons: set-up, checks, the emergency stop, and an instance's boot."""
