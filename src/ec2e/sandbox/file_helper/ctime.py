"""How finely a file system tells one write from the next. Two writes within one tick get the same ctime."""

_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


def tick_seconds(changed_ns: int) -> float:
    """Gives the tick of the clock that made this ctime. A whole number of seconds suggests a coarse one."""
    return _FINE_TICK_SECONDS if changed_ns % 10**9 else _COARSE_TICK_SECONDS
