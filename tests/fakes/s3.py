"""An S3 on loopback that checks what moto does not: each signature, its lifetime and its region.

The check is written from AWS's description of Signature Version 4, and shares no code with botocore.
"""

import calendar
import contextlib
import hashlib
import hmac
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote

KEY_ID, SECRET = "AKIAUSERSOWNKEY", "users/own+secret"


def _signature(method, path, query, host):
    scope = query["X-Amz-Credential"].partition("/")[2]
    pairs = sorted((quote(k, ""), quote(v, "")) for k, v in query.items() if k != "X-Amz-Signature")
    request = [method, quote(path), "&".join(map("=".join, pairs)), f"host:{host}", "", "host"]
    digest = hashlib.sha256("\n".join([*request, "UNSIGNED-PAYLOAD"]).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for word in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{scope}\n{digest}"]:
        key = hmac.digest(key, word.encode(), "sha256")
    return key.hex()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _serve(self):
        path, _, text = self.path.partition("?")
        path, query = unquote(path), dict(parse_qsl(text, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append((self.command, path))
        signed = calendar.timegm(time.strptime(query["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
        if planted := self.server.hook(self.command, query):
            self._refuse(*planted)
        elif query["X-Amz-Credential"].split("/")[2] != self.server.region:
            self._refuse(400, "AuthorizationQueryParametersError")
        elif query["X-Amz-Signature"] != _signature(self.command, path, query, self.headers["Host"]):
            self._refuse(403, "SignatureDoesNotMatch")
        elif time.time() > signed + int(query["X-Amz-Expires"]):
            self._refuse(403, "AccessDenied")
        elif self.command in ("GET", "HEAD"):
            self._read(path)
        else:
            self._write(path, query, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _read(self, path):
        if (data := self.server.objects.get(path)) is None:
            return self._refuse(404, "NoSuchKey")
        etag = f'"{len(data)}-{hashlib.md5(data[:100]).hexdigest()}"'
        if self.headers.get("If-Match", etag) != etag:
            return self._refuse(412, "PreconditionFailed")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._reply(206, data[int(span[1]) : int(span[2]) + 1], ETag=etag)
        self._reply(200, data, ETag=etag)

    def _write(self, path, query, body):
        uploads, answer = self.server.uploads, b""
        if "uploads" in query:
            uploads["a+b/c="], answer = {}, b"<Result><UploadId>a+b/c=</UploadId></Result>"
        elif "partNumber" in query:
            uploads[query["uploadId"]][query["partNumber"]] = body
        elif self.command == "POST":
            parts = uploads.pop(query["uploadId"])
            self.server.objects[path] = b"".join(map(parts.get, re.findall(r"Number>(\d+)", body.decode())))
        elif self.command == "DELETE":
            del uploads[query["uploadId"]]
        else:
            self.server.objects[path] = body
        self._reply(200, answer, ETag='"part"')

    def _refuse(self, status, code):
        """Like S3, it repeats the request in its error."""
        body = f"<Error><Code>{code}</Code><Message>{self.path}</Message></Error>".encode()
        self._reply(status, body, **{"x-amz-bucket-region": self.server.region})

    def _reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *details):
        pass


@contextlib.contextmanager
def serve(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.objects, server.uploads, server.calls = {}, {}, []
        server.region, server.hook = "us-east-1", lambda method, query: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
