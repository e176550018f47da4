"""Talking to the schedd: the broker's child process that makes its calls, and the commands' queries."""
