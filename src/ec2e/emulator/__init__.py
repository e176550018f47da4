"""A private HTCondor pool and an emulated AWS, whose instances boot the real agent."""


class EmulatorError(Exception):
    """The emulator cannot go on. The text says why, and what to do."""
