"""An emulated instance: the shipped agent, hooks and startd, run as processes of this machine."""
