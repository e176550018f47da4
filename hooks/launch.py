#!/usr/bin/python3 -IS
"""What the starter starts: asks the agent for the job's process, and becomes it.

A starter gives a fetched job no slot name, thread counts, GPUs or machine ad, and does not tell its hooks
why a job failed to start. Going through here mends that, and keeps the user's ad away from the daemons.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import sys

address, ticket = sys.argv[1:]


def ask(verb: str, body: bytes) -> bytes:
    agent = _socket.socket(_socket.AF_UNIX)
    agent.connect("\0" + address)
    agent.sendall(f"{verb}\n{ticket}\n".encode() + body)
    agent.shutdown(_socket.SHUT_WR)
    return b"".join(iter(lambda: agent.recv(65536), b""))


def interpreter(program: bytes) -> bytes:
    """A script whose interpreter is missing fails as if the script were."""
    try:
        with open(program, "rb") as file:
            first = file.readline(256)
    except OSError:
        return b""
    return first[2:].strip(b" \n") if first.startswith(b"#!") else b""


# Python adds LC_CTYPE to its own environment. This is the one that the starter gave.
with open("/proc/self/environ", "rb") as environ:
    answer = ask("launch", environ.read())
if not answer:
    sys.exit("the agent has withdrawn the job")
directory, streams, argv, environment = marshal.loads(answer)

step = "directory"
try:
    posix.chdir(directory)
    for number, (step, path) in enumerate(streams):
        flags = posix.O_RDONLY if step == "input" else posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND
        posix.dup2(posix.open(path, flags, 0o666), number)
    step = "exec"
    # Python ignores this, and a job would inherit that. It ignores SIGPIPE too, but so does a starter.
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    posix.execve(argv[0], argv, environment)
except OSError as error:
    blamed = interpreter(argv[0]) if step == "exec" and isinstance(error, FileNotFoundError) else b""
    ask("failed", f"{step} {error.errno} ".encode() + blamed)
    sys.exit(1)
