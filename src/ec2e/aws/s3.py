"""The bucket, as a Store."""

import contextlib
import functools
import itertools
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, TypeVar

from botocore.exceptions import IncompleteReadError, ReadTimeoutError, ResponseStreamingError

from ec2e.aws.errors import AwsFault, Refusal, Stated
from ec2e.aws.session import Account, Reply
from ec2e.protocol.failures import Cause, Fault, fault

PART_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**18
_MAX_PARTS = 10_000
_MAX_DELETES = 1000
_BODY_TRIES = 3

# A transfer may always hold one part in memory. It borrows more from here, but never waits to,
# so a stalled transfer stops no other.
_SPARE_PARTS = 4
_spare = threading.Semaphore(_SPARE_PARTS)

T = TypeVar("T")


def part_bytes(number: int) -> int:
    """A stream's size is unknown and S3 takes 10,000 parts, so they grow: to 16 GiB evenly, then to 4 TiB."""
    return PART_BYTES << max(0, (number - 1) // 1000 - 1)


def _overlapped(tasks: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """The tasks' results, in order. A task is drawn only when there is memory for it."""
    running: deque[Future[T]] = deque()
    with contextlib.ExitStack() as borrowed, ThreadPoolExecutor(_SPARE_PARTS + 1, "s3") as pool:
        for task in tasks:
            running.append(pool.submit(task))
            if _spare.acquire(blocking=False):
                borrowed.callback(_spare.release)
            else:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _read_part(source: IO[bytes], size: int) -> IO[bytes]:
    """The part is left at its end. Grown parts wait on disk, and /tmp may be memory."""
    part = tempfile.SpooledTemporaryFile(PART_BYTES, dir="/var/tmp")  # noqa: SIM115
    while part.tell() < size and (chunk := source.read(min(_CHUNK_BYTES, size - part.tell()))):
        part.write(chunk)
    return part


class Bucket:
    def __init__(self, account: Account, name: str) -> None:
        self._name = name
        self._s3 = account.service("s3", {"BUCKET": Stated("EC2E_BUCKET", name)})

    def put(self, key: str, source: IO[bytes]) -> None:
        first = _read_part(source, PART_BYTES)
        if first.tell() < PART_BYTES:
            self._send("put_object", first, Key=key)
            return
        started = self._call("create_multipart_upload", Key=key, ChecksumAlgorithm="CRC32")
        upload = {"Key": key, "UploadId": started["UploadId"]}
        try:
            parts = list(_overlapped(self._part_uploads(upload, first, source)))
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except BaseException:
            with contextlib.suppress(Fault):  # the bucket's lifecycle rule is the backstop
                self._call("abort_multipart_upload", **upload)
            raise

    def get(self, key: str, sink: IO[bytes]) -> bool:
        try:
            first = self._fetch(key, 0)
        except AwsFault as error:
            if error.code in ("NoSuchKey", "InvalidRange"):  # an empty object has no range
                return error.code == "InvalidRange"
            raise
        _drain(first, sink)
        size = int(first.get("ContentRange", "/0").rpartition("/")[2])
        if size > PART_BYTES:
            starts = range(PART_BYTES, size, PART_BYTES)
            tasks = (functools.partial(self._fetch_more, key, start, first["ETag"]) for start in starts)
            with contextlib.closing(_overlapped(tasks)) as parts:
                for part in parts:
                    _drain(part, sink)
        return True

    def exists(self, key: str) -> bool:
        # An error in answer to HEAD has no code: a missing bucket would pass for a missing key.
        listed = self._call("list_objects_v2", Prefix=key, MaxKeys=1)
        return any(entry["Key"] == key for entry in listed.get("Contents", ()))

    def keys(self, prefix: str) -> list[str]:
        listed = self._s3.all("list_objects_v2", "Contents", Bucket=self._name, Prefix=prefix)
        return [entry["Key"] for entry in listed]

    def delete(self, keys: Iterable[str]) -> None:
        remaining = ({"Key": key} for key in keys)
        while batch := list(itertools.islice(remaining, _MAX_DELETES)):
            reply = self._call("delete_objects", Delete={"Objects": batch, "Quiet": True})
            for error in reply.get("Errors", ()):
                raise self._s3.fault("delete_objects", Refusal(error["Code"], error["Key"]))

    def _call(self, operation: str, **params: Any) -> Reply:
        return self._s3.call(operation, Bucket=self._name, **params)

    def _send(self, operation: str, body: IO[bytes], **params: Any) -> Reply:
        def send(client: Any) -> Any:
            body.seek(0)
            return getattr(client, operation)(Bucket=self._name, Body=body, **params)

        with body:
            return self._s3.run(operation, send)

    def _part_uploads(
        self, upload: Reply, part: IO[bytes], source: IO[bytes]
    ) -> Iterator[Callable[[], Reply]]:
        for number in range(1, _MAX_PARTS + 1):
            yield functools.partial(self._upload_part, upload, number, part)
            part = _read_part(source, part_bytes(number + 1))
            if not part.tell():
                return
        raise fault(Cause.UNSUPPORTED, f"{upload['Key']} is over the limit of 4 TiB for one transfer")

    def _upload_part(self, upload: Reply, number: int, part: IO[bytes]) -> Reply:
        reply = self._send("upload_part", part, PartNumber=number, ChecksumAlgorithm="CRC32", **upload)
        return {"PartNumber": number} | {
            name: reply[name] for name in ("ETag", "ChecksumCRC32") if name in reply
        }

    def _fetch(self, key: str, start: int, **conditions: str) -> Reply:
        """One part, with its body as a queue of chunks. The SDK does not retry a body that breaks off."""
        span = f"bytes={start}-{start + PART_BYTES - 1}"

        def fetch(client: Any, tries: int = _BODY_TRIES) -> Any:
            reply = client.get_object(Bucket=self._name, Key=key, Range=span, **conditions)
            try:
                with contextlib.closing(reply["Body"]) as body:
                    return reply | {"Body": deque(body.iter_chunks(_CHUNK_BYTES))}
            except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                if tries == 1:
                    raise
            return fetch(client, tries - 1)

        return self._s3.run("get_object", fetch)

    def _fetch_more(self, key: str, start: int, etag: str) -> Reply:
        try:
            return self._fetch(key, start, IfMatch=etag)
        except AwsFault as error:
            if error.code in ("PreconditionFailed", "NoSuchKey", "InvalidRange"):
                raise fault(Cause.BAD_RESULT, f"s3://{self._name}/{key} changed while it was read") from None
            raise


def _drain(part: Reply, sink: IO[bytes]) -> None:
    while part["Body"]:
        sink.write(part["Body"].popleft())
