#!/usr/bin/python3 -IS
"""Run at boot as a job account, to show that it can run the hooks. Says whether HOST PORT answers it."""

import socket
import sys

if len(sys.argv) > 1:
    try:
        socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=1).close()
    except OSError:
        sys.exit()
    print("reached")
