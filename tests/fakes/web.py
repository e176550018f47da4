"""A web server on loopback, for jobs' URLs."""

import contextlib
import threading
from collections import Counter
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    """GET gives the file's own name. Below /gone/ there is nothing, and /shaky/ fails once."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._answer(self.path.rpartition("/")[2].encode())

    def do_PUT(self):
        self.server.uploads[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(b"")

    def _answer(self, body):
        self.server.requests[self.path] += 1
        if self.path.startswith("/gone/"):
            self.send_error(HTTPStatus.NOT_FOUND)
        elif self.path.startswith("/shaky/") and self.server.requests[self.path] == 1:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *details):
        pass


@contextlib.contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.uploads, server.requests = {}, Counter()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
