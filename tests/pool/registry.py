"""A container registry on loopback, which serves one directory as an image."""

import contextlib
import gzip
import hashlib
import io
import json
import platform
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OCI = "application/vnd.oci.image"


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _paths(name, root, entry_point):
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for child in root.iterdir():
                archive.add(child, child.name)
        layer = buffer.getvalue()
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": entry_point},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    blobs = {"config.v1+json": json.dumps(config).encode(), "layer.v1.tar+gzip": gzip.compress(layer, 1)}
    first, *layers = [
        {"mediaType": f"{OCI}.{kind}", "digest": _digest(data), "size": len(data)}
        for kind, data in blobs.items()
    ]
    manifest = json.dumps(
        {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "config": first, "layers": layers}
    ).encode()
    return (
        {"/v2/": b"{}"}
        | {f"/v2/{name}/manifests/{tag}": manifest for tag in ("latest", _digest(manifest))}
        | {f"/v2/{name}/blobs/{_digest(data)}": data for data in blobs.values()}
    )


@contextlib.contextmanager
def registry(name, root, entry_point):
    """Gives its docker:// URL, and a list that grows by the size of each download."""
    paths, downloads = _paths(name, root, entry_point), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = paths.get(self.path, b"")
            self.send_response(200 if data else 404)
            self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Docker-Content-Digest", _digest(data))
            self.end_headers()
            return data

        def do_GET(self):
            downloads.append(self.wfile.write(self.do_HEAD()))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"docker://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()
