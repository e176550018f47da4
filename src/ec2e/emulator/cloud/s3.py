"""S3: moto's, with short cuts for plain reads and writes of objects."""

import contextlib
import re
import threading

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.s3.responses import S3Response

from ec2e.emulator.cloud import wire
from ec2e.emulator.cloud.http import Reply
from ec2e.emulator.cloud.wire import ApiCall

# Any of these makes a request more than a plain one.
_SPECIAL_HEADER = re.compile(
    r"if-(?!match)|content-(type|encoding|disposition)|x-amz-(meta|copy|tagging|server-side|storage|acl)"
)
_RANGE = re.compile(r"bytes=(\d+)-(\d*)")


class S3:
    def __init__(self) -> None:
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.lock = threading.Lock()

    def __call__(self, call: ApiCall) -> Reply:
        bucket, _, key = call.resource.partition("/")
        # moto is not safe for threads, but assembling a large object must not hold up the rest.
        slow = call.operation in ("UploadPart", "CompleteMultipartUpload")
        with contextlib.nullcontext() if slow else self.lock:
            reply = None
            if bucket in self.backend.buckets and not any(map(_SPECIAL_HEADER.match, call.request.headers)):
                if call.operation == "PutObject" and "if-match" not in call.request.headers:
                    reply = Reply(
                        200, b"", {"etag": self.backend.put_object(bucket, key, call.request.body).etag}
                    )
                elif call.operation == "GetObject":
                    reply = self._get(bucket, key, call.request.headers)
            dispatch = S3Response.key_dispatch if key else S3Response.bucket_dispatch
            return reply or wire.ask_moto(dispatch, call.request)

    def _get(self, bucket: str, key: str, headers: dict[str, str]) -> Reply | None:
        """None leaves the answer to moto, which reads a whole object to serve each range of it."""
        found = self.backend.get_object(bucket, key)
        span = _RANGE.fullmatch(headers.get("range", "bytes=0-"))
        if not (found and span) or headers.get("if-match", found.etag) != found.etag:
            return None
        start, end = int(span[1]), min(found.size, int(span[2]) + 1 if span[2] else found.size)
        if start >= end:
            return None
        with found.lock:
            found._value_buffer.seek(start)
            body = found._value_buffer.read(end - start)
        about = {**found.metadata, "etag": found.etag, "last-modified": found.last_modified_RFC1123}
        if "range" not in headers:
            return Reply(200, body, about)
        return Reply(206, body, {**about, "content-range": f"bytes {start}-{end - 1}/{found.size}"})
