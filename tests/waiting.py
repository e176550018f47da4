"""Tests wait for a condition, with a deadline."""

import time

import psutil


def wait_for(condition, what="", timeout=60, interval=0.1):
    """Returns the first true value of `condition()`. `what` may be a function, called on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what or condition}")
        time.sleep(interval)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
