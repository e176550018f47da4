"""A job's objects in S3, moved by URLs that the submit host signs: the Objects port.

A signed URL is a credential, and the SDK's errors quote it. So no error's text is ever passed on.
"""

import contextlib
import errno
import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import escape, unescape

import urllib3
from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError, SSLError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from ec2e.aws.url_payments import UrlPayments, bucket_of
from ec2e.protocol import s3_urls
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.ports import Cancelled
from ec2e.protocol.s3_urls import MAX_CALLS, ObjectVersion, S3Call, SignedUrls, UrlBytes
from ec2e.protocol.structs import replace
from ec2e.store import multipart
from ec2e.store.multipart import Buffers

_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)  # seconds before each try
_PASSING_CODES = ("RequestTimeout", "InternalError", "SlowDown")
_NETWORK_ERRORS = (BotoCoreError, urllib3.exceptions.HTTPError, OSError)
_MAX_XML_BYTES = 64 * 1024


class _Response(NamedTuple):
    status: int
    headers: Any
    text: str  # the body, unless that is an object's
    part: IO[bytes] | None

    def field(self, name: str) -> str:
        found = re.search(f"<{name}>([^<]*)</{name}>", self.text)
        return unescape(found[1]) if found else ""


class SignedObjects:
    """Moves one attempt's objects. Calls raise Cancelled once `halted` is set."""

    def __init__(
        self,
        sign: Callable[[tuple[S3Call, ...]], SignedUrls],
        price: Callable[[UrlBytes], bool],
        halted: threading.Event,
    ) -> None:
        self._payments = UrlPayments(price)
        self._unsent: dict[str, int] = {}  # the sizes of the expected uploads, by URL
        self._sign, self._halted = sign, halted
        self._lock = threading.Lock()
        self._signed: dict[S3Call, tuple[str, float]] = {}  # with the time at which to ask again
        self._expected: dict[S3Call, None] = {}
        self._regions: dict[str, str] = {}  # by bucket, as S3 has given them

    def expect_downloads(self, urls: Sequence[str]) -> None:
        self._expected = {call: None for url in urls for call in (S3Call("head", url), S3Call("get", url))}

    def expect_uploads(self, sizes: Mapping[str, int]) -> None:
        self._expected, self._unsent = {S3Call("put", url): None for url in sizes}, dict(sizes)
        self._payments.pay(sizes, True, self._regions)

    def version(self, url: str) -> ObjectVersion:
        head = self._try(S3Call("head", url))
        if head.status == 200:
            size = int(head.headers.get("Content-Length", 0))
            return ObjectVersion(size, head.headers.get("ETag", ""), head.headers.get("Last-Modified", ""))
        # The answer to a HEAD has no body, so only a GET says what is wrong.
        self._call(S3Call("get", url), {"Range": "bytes=0-0"})
        raise _refusal(S3Call("head", url), head)

    def get(self, url: str, version: ObjectVersion, sink: IO[bytes]) -> None:
        self._payments.pay({url: version.size}, False, self._regions)
        with contextlib.closing(Buffers()) as buffers:
            fetch = functools.partial(self._get_part, url, version, buffers)
            multipart.download(fetch, 0, version.size, sink, buffers)

    def put(self, url: str, source: IO[bytes]) -> None:
        too_large = s3_urls.blame(url, True, "it is over the limit of 4 TB for one object")
        multipart.upload(
            source,
            lambda body: self._put(S3Call("put", url), body),
            lambda: self._begin_upload(url),
            lambda: fault(*too_large, errno.EFBIG),
        )
        self._unsent.pop(url, None)

    def abort(self, call: S3Call) -> None:
        """For an upload that another process began. S3 answers 404 if it is over, or its bucket is gone."""
        response = self._try(call)
        if response.status >= 300 and response.status != 404:
            raise _refusal(call, response)

    def _get_part(self, url: str, version: ObjectVersion, buffers: Buffers, start: int) -> IO[bytes]:
        size = min(multipart.PART_BYTES, version.size - start)
        headers = {"Range": f"bytes={start}-{start + size - 1}"}
        headers |= {"If-Match": version.etag} if version.etag else {}
        response = self._call(S3Call("get", url), headers, buffers=buffers)
        if not response.part or response.part.tell() != size or (response.status != 206 and start):
            raise fault(*s3_urls.blame(url, False, "the server did not send the range that it was asked for"))
        return response.part

    def _begin_upload(self, url: str) -> multipart.MultipartUpload[str]:
        upload = self._call(S3Call("begin", url)).field("UploadId")
        parts = [S3Call("part", url, upload=upload, part=n) for n in range(1, multipart.MAX_PARTS + 1)]
        abort_call = S3Call("abort", url, upload=upload)
        with self._lock:
            # The abort is signed at once, since an attempt that has been stopped can ask for nothing.
            self._expected = dict.fromkeys([abort_call, *parts]) | self._expected

        def complete(etags: list[str]) -> None:
            self._expect_no_parts()
            self._call(S3Call("complete", url, upload=upload), body=_completion(etags))

        def abort() -> None:
            self._expect_no_parts()
            with contextlib.suppress(*_NETWORK_ERRORS):  # Its text would quote the signed URL.
                self._send(abort_call, self._url(abort_call), {}, b"", None)

        return multipart.MultipartUpload(
            lambda number, part: self._put(parts[number - 1], part), complete, abort
        )

    def _expect_no_parts(self) -> None:
        with self._lock:
            self._expected = {call: None for call in self._expected if not call.upload}

    def _put(self, call: S3Call, body: IO[bytes]) -> str:
        """Gives the ETag."""
        return str(self._call(call, {"Content-Length": str(body.tell())}, body).headers.get("ETag", ""))

    def _call(
        self,
        call: S3Call,
        headers: dict[str, str] | None = None,
        body: bytes | IO[bytes] = b"",
        buffers: Buffers | None = None,
    ) -> _Response:
        response = self._try(call, headers, body, buffers)
        if response.status == 412:
            raise fault(Cause.SHARED_FILE_CHANGED, s3_urls.shown(call.url))
        # The end of a multipart upload can fail inside a reply that succeeds.
        if response.status >= 300 or response.field("Code"):
            raise _refusal(call, response)
        return response

    def _try(
        self,
        call: S3Call,
        headers: dict[str, str] | None = None,
        body: bytes | IO[bytes] = b"",
        buffers: Buffers | None = None,
    ) -> _Response:
        """Gives the first answer that another try would not change."""
        bucket, signed_afresh = bucket_of(call.url), False
        for pause in _PAUSES:
            if self._halted.wait(pause):
                raise Cancelled
            url = self._url(call)
            try:
                response = self._send(call, url, headers or {}, body, buffers)
            except _NETWORK_ERRORS as error:
                problem = _unreachable(call, url, error)
                continue
            problem = fault(Cause.URL_OUTAGE, _refusal(call, response).failure.detail)
            region = response.headers.get("x-amz-bucket-region") or response.field("Region")
            is_elsewhere = re.fullmatch(s3_urls.REGION, region) and f"%2F{region}%2Fs3%2F" not in url
            if response.status in (301, 307, 400) and is_elsewhere:
                self._move_bucket(bucket, region)
            elif response.status in (400, 403) and not signed_afresh:
                # A signature dies with the temporary keys that made it, whatever its own lifetime.
                signed_afresh = True
                self._signed.pop(call, None)
            elif (
                response.status < 500
                and response.status != 429
                and response.field("Code") not in _PASSING_CODES
            ):
                return response
        raise problem

    def _move_bucket(self, bucket: str, region: str) -> None:
        with self._lock:
            if self._regions.get(bucket) == region:  # Another thread's call was told first.
                return
            self._regions[bucket] = region
            self._expected, self._signed = dict.fromkeys([*self._signed, *self._expected]), {}
        unsent = {each: size for each, size in self._unsent.copy().items() if bucket_of(each) == bucket}
        self._payments.pay(unsent, True, self._regions)  # They were priced for another region.

    def _url(self, call: S3Call) -> str:
        """A round trip to the submit host is slow, so calls that are expected soon are signed along."""
        with self._lock:
            url, renew_at = self._signed.get(call, ("", 0.0))
            if time.monotonic() < renew_at:
                return url
            self._expected.pop(call, None)
            batch = [call, *itertools.islice(self._expected, MAX_CALLS - 1)]
            for each in batch:
                self._expected.pop(each, None)
            asked = time.monotonic()
            signed = self._sign(
                tuple(replace(each, region=self._regions.get(bucket_of(each.url), "")) for each in batch)
            )
            self._signed |= {
                each: (url, asked + signed.seconds / 2) for each, url in zip(batch, signed.urls, strict=True)
            }
            return signed.urls[0]

    def _send(
        self,
        call: S3Call,
        url: str,
        headers: dict[str, str],
        body: bytes | IO[bytes],
        buffers: Buffers | None,
    ) -> _Response:
        if not isinstance(body, bytes):
            body.seek(0)
        request = AWSRequest(call.method, url, headers, body or None, stream_output=True).prepare()
        response = _session("/".join(url.split("/")[:3])).send(request)
        with contextlib.closing(response.raw) as raw:
            if call.verb == "get" and response.status_code < 300:
                part = buffers.fill(raw, multipart.PART_BYTES) if buffers else None
                return _Response(response.status_code, response.headers, "", part)
            text = raw.read(_MAX_XML_BYTES).decode(errors="replace")
        return _Response(response.status_code, response.headers, text, None)


@functools.lru_cache(maxsize=16)
def _session(origin: str) -> Any:
    """It follows no redirect, so no server can send the agent on to the metadata service."""
    proxies, bundle = proxies_and_bundle(origin)
    return URLLib3Session(bundle or True, proxies, timeout=(10, 60), max_pool_connections=32)


def proxies_and_bundle(url: str) -> tuple[dict[str, str], str | None]:
    """Gives the way to a host, and any file of certificates to trust, as the SDK's own clients find them."""
    return get_environ_proxies(url), os.environ.get("AWS_CA_BUNDLE") or None


def _completion(etags: Sequence[str]) -> bytes:
    listed = "".join(
        f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
        for number, etag in enumerate(etags, 1)
    )
    return f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()


def _refusal(call: S3Call, response: _Response) -> Fault:
    """Only the code is quoted. S3's other fields repeat the signature and the key's id."""
    code = re.sub(r"\W", "", response.field("Code"))[:64]
    why = f"the server answered {response.status} {code}".rstrip()
    number = {403: errno.EACCES, 404: errno.ENOENT}.get(response.status, errno.EPROTO)
    return fault(*s3_urls.blame(call.url, call.writes, why), number)


def _unreachable(call: S3Call, signed_url: str, error: Exception) -> Fault:
    """An unreachable AWS is an outage. Any other host may be a typing mistake, so the job is blamed."""
    host = signed_url.split("/")[2]
    why = "its certificate is not trusted" if isinstance(error, SSLError) else type(error).__name__
    cause, detail = s3_urls.blame(call.url, call.writes, f"{host} cannot be reached ({why})")
    is_own_host = host == bucket_of(call.url) and not host.endswith(".amazonaws.com")
    return fault(cause if is_own_host else Cause.OUTAGE, detail, errno.EHOSTUNREACH)
