"""The port on loopback that `condor_chirp` and `htchirp` call, in place of a starter's."""

import contextlib
import secrets
import socket
import threading

from ec2e.job_services.chirp_commands import NOT_AUTHENTICATED, ChirpConnection
from ec2e.job_services.chirp_line import JobChirp
from ec2e.protocol.chirp import MAX_LINE
from ec2e.protocol.failures import Fault
from ec2e.protocol.ports import Cancelled

_COOKIE_SECONDS = 10.0
_MAX_CONNECTIONS = 64  # of one job


class ChirpServer:
    """Each job has a port of its own, so one that floods it delays no other. Only the job has its cookie."""

    def __init__(self, chirp: JobChirp) -> None:
        self._chirp = chirp
        self._cookie = secrets.token_hex(16)
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.config = f"127.0.0.1 {self._listener.getsockname()[1]} {self._cookie}\n".encode()
        threading.Thread(target=self._accept, name="chirp", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):  # it has been shut down
            while self._room.acquire():
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="chirp", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with (
                contextlib.suppress(OSError, Fault, Cancelled),
                connection,
                connection.makefile("rb") as reader,
            ):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(_COOKIE_SECONDS)
                if not secrets.compare_digest(
                    reader.readline(MAX_LINE).strip(), b"cookie " + self._cookie.encode()
                ):
                    connection.sendall(b"%d\n" % NOT_AUTHENTICATED)
                    return
                connection.sendall(b"0\n")
                connection.settimeout(None)
                ChirpConnection(self._chirp, reader, connection.sendall).serve()
        finally:
            self._room.release()
