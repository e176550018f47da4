"""Does users' file I/O in processes that run as those users."""


class Helper:
    """One for each daemon. Any thread may use it. Hand it to SubmitSide or InstanceSide."""

    def close(self) -> None:
        """Ends the zygote and every operation that is still running."""
