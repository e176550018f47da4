#!/usr/bin/python3 -IS
"""The startd's fetch hook and the starter's exit hook: hands the ad to the agent, and prints its answer.

It runs twice for every job. `os` and `socket` would double its time, hence the modules beneath them.
"""

import _socket
import posix
import sys

# The fetch hook has no argument. The exit hook's is "exit" or "evict".
verb = sys.argv[1] if len(sys.argv) > 1 else "fetch"
agent = _socket.socket(_socket.AF_UNIX)
agent.connect(b"\0" + posix.environ[b"EC2E_AGENT_SOCKET"])
agent.sendall(verb.encode() + b"\n" + sys.stdin.buffer.read())
agent.shutdown(_socket.SHUT_WR)
while answer := agent.recv(65536):
    sys.stdout.buffer.write(answer)
