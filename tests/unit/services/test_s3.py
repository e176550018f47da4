"""The submit host's real signer and the agent's real client, on an S3 that checks signatures."""

import contextlib
import errno
import io
import itertools
import os
import threading
from types import SimpleNamespace

import pytest

from ec2e.as_user.helper import Helper
from ec2e.aws import signed_objects, signing
from ec2e.aws.session import AwsAccount
from ec2e.aws.signed_objects import SignedObjects
from ec2e.emulator.installation import NO_AWS_FILES
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.ports import AskingJob, Progress
from ec2e.protocol.s3_urls import S3Call, SignQuestion, UrlBytes, locate
from ec2e.protocol.work import Files, S3Access
from ec2e.sandbox.instance_side import s3_objects
from ec2e.services.home import HomeServices
from ec2e.settings.s3_syntax import s3_grants
from ec2e.store import multipart
from ec2e.system.read_record import ReadRecord
from tests.fakes import certificates, s3
from tests.unit.sandbox.rig import OWNER, SITE_SECRET, TASKS, open_directory

KEYS = S3Access("id", "secret")
LARGE = os.urandom(1024) * (2 * multipart.PART_BYTES // 1024 + 5)


@pytest.fixture(scope="module")
def helper():
    with contextlib.closing(Helper(TASKS)) as helper:
        yield helper


class Site:
    def __init__(self, helper, directory, server):
        self.directory, self.server, self.questions = directory, server, []
        self.priced, self.too_dear = [], None  # the region to which nothing may move
        self.home = HomeServices(
            helper,
            signing.Signer(AwsAccount("us-east-1")),
            "own",
            SITE_SECRET,
            ReadRecord(directory / "reads"),
        )
        (directory / "id").write_bytes(b"\xef\xbb\xbf" + s3.KEY_ID.encode() + b"\r\n")
        (directory / "secret").write_text(f" {s3.SECRET}\n\n")

    def signer(self, access=KEYS, grants="", **commands):
        asker = AskingJob("1.0", OWNER, Files(str(self.directory), s3=access, **commands), s3_grants(grants))

        def sign(calls):
            self.questions.append(calls)
            return self.home.answer(SignQuestion(calls), asker, Progress())

        return sign

    def objects(self, *arguments, **commands):
        return SignedObjects(self.signer(*arguments, **commands), self.price, threading.Event())

    def price(self, question):
        self.priced.append(question)
        if question.region == self.too_dear:
            raise fault(Cause.PRICE, "too dear")
        return bool(question.region)


@pytest.fixture
def site(helper, monkeypatch):
    with open_directory() as directory, s3.serve() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in {
            **NO_AWS_FILES,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "BROKER",
            "AWS_SECRET_ACCESS_KEY": s3.SECRET,
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(signed_objects, "_PAUSES", (0,) * 5)
        signing._unsigned_client.cache_clear()
        yield Site(helper, directory, server)
        signing._unsigned_client.cache_clear()


def download(objects, url):
    objects.get(url, objects.version(url), sink := io.BytesIO())
    return sink.getvalue()


def failure_of(call, *arguments):
    with pytest.raises(Fault) as raised:
        call(*arguments)
    assert "Signature=" not in str(raised.value) and s3.KEY_ID not in str(raised.value)
    return raised.value.failure


@pytest.mark.parametrize("key", ["plain", "a b+c/é日本.dat", "100%25 &x=y#z~*(1)", "a//b"])
@pytest.mark.parametrize("data", [b"", b"some"])
def test_any_key_goes_up_and_comes_down(site, key, data):
    url = f"s3://data/{key}"
    objects = site.objects(inputs=(url,), stdout=url)
    objects.put(url, io.BytesIO(data))
    assert site.server.objects == {f"/data/{key}": data}
    assert download(objects, url) == data


def test_a_large_object_moves_in_parts_that_overlap_and_are_signed_together(site):
    together = threading.Barrier(2, timeout=20)

    def meet(method, query):
        if query.get("partNumber") in ("1", "2"):
            together.wait()

    site.server.hook, url = meet, "s3://data/out/large"
    objects = site.objects(inputs=(url,), output_destination="s3://data/out/")
    objects.put(url, io.BytesIO(LARGE))
    assert len(site.questions) == 3  # the beginning, the parts and the end
    assert download(objects, url) == LARGE
    assert [method for method, _ in site.server.calls].count("GET") == 3


def test_outputs_of_one_part_overlap_between_the_first_and_the_last(site):
    contents = {f"s3://data/out/{number}": bytes([number]) * 2**21 for number in range(4)}
    together, puts = threading.Barrier(2, timeout=20), itertools.count()

    def meet(method, query):
        if next(puts) in (1, 2):
            together.wait()

    site.server.hook, streams = meet, map(io.BytesIO, contents.values())
    objects = site.objects(output_destination="s3://data/out")
    s3_objects.upload(objects, [(url, 2**21) for url in contents], SimpleNamespace(reading=streams.__next__))
    assert site.server.objects == {url[4:]: data for url, data in contents.items()}
    assert (len(site.server.calls), site.server.calls[-1]) == (4, ("PUT", "/data/out/3"))


def test_an_upload_that_is_refused_midway_leaves_no_parts(site):
    site.server.hook = lambda method, query: query.get("partNumber") == "2" and (403, "AccessDenied")
    failure = failure_of(site.objects(stdout="s3://data/x").put, "s3://data/x", io.BytesIO(LARGE))
    assert (failure.code, failure.subcode) == (12, errno.EACCES)
    assert "s3://data/x: the server answered 403 AccessDenied" in failure.reason
    assert (site.server.uploads, site.server.objects) == ({}, {})


@pytest.mark.parametrize("access", [KEYS, S3Access()])
def test_the_submit_host_aborts_an_upload_and_takes_one_that_is_over_as_done(site, access):
    abort = S3Call("abort", "s3://data/x", "eu-west-3", "left")
    files = Files(str(site.directory), s3=access, output_destination=abort.url)
    arguments = abort, AskingJob("1.0", OWNER, files, s3_grants("* write s3://data")), Progress()
    site.server.region, site.server.uploads["left"] = abort.region, {"1": b"part"}
    site.home.abort_upload(*arguments)
    assert site.server.uploads == {}
    site.server.hook = lambda method, query: (404, "NoSuchUpload")
    site.home.abort_upload(*arguments)
    site.server.hook = lambda method, query: (403, "AccessDenied")
    assert "403 AccessDenied" in failure_of(site.home.abort_upload, *arguments).detail


def test_bytes_are_priced_before_they_move_and_again_if_the_bucket_is_elsewhere(site):
    urls, data = ("s3://data/out/a", "s3://data/out/b"), bytes(100_000)
    objects = site.objects(inputs=urls, stdout=urls[0], stderr=urls[1])
    site.server.objects["/data/out/a"] = data
    assert download(objects, urls[0]) == download(objects, urls[0]) == data
    assert site.priced == [UrlBytes(urls[0], len(data), False)]  # and it was free
    site.server.region = site.too_dear = "eu-west-3"
    objects.expect_uploads(dict.fromkeys(urls, len(data)))
    assert failure_of(objects.put, urls[1], io.BytesIO(data)).cause is Cause.PRICE
    assert [(each.size, each.region) for each in site.priced[1:]] == [(200_000, ""), (200_000, "eu-west-3")]
    assert list(site.server.objects) == ["/data/out/a"]


@pytest.mark.parametrize(
    ("url", "region", "refusals"),
    [
        ("s3://data/x", "", 1),
        ("s3://data/x", "eu-west-3", 0),
        ("s3://data.s3.eu-west-3.amazonaws.com/x", "", 0),
    ],
)
def test_a_bucket_in_another_region_is_found(site, url, region, refusals):
    site.server.region, site.server.objects["/data/x"] = "eu-west-3", b"far"
    assert download(site.objects(S3Access("id", "secret", region=region), inputs=(url,)), url) == b"far"
    assert len(site.server.calls) == 2 + refusals


def test_a_signature_that_has_stopped_working_is_asked_for_again(site):
    site.server.objects["/data/x"] = b"here"
    objects = site.objects(inputs=("s3://data/x",))
    objects.expect_downloads(["s3://data/x"])
    version, troubles = objects.version("s3://data/x"), [(503, "SlowDown"), (400, "ExpiredToken")]
    site.server.hook = lambda method, query: troubles and troubles.pop()
    objects.get("s3://data/x", version, sink := io.BytesIO())
    assert (sink.getvalue(), [len(calls) for calls in site.questions]) == (b"here", [2, 1])


def test_an_object_that_changes_while_it_is_read_is_never_mixed(site):
    site.server.objects["/data/x"] = b"old"
    objects = site.objects(inputs=("s3://data/x",))
    version = objects.version("s3://data/x")
    site.server.objects["/data/x"] = b"new"
    failure = failure_of(objects.get, "s3://data/x", version, io.BytesIO())
    assert failure.cause is Cause.SHARED_FILE_CHANGED  # which is never counted against the instance


def test_a_missing_object_a_wrong_key_and_an_outage_are_told_apart(site):
    url = "s3://data/x"
    missing = failure_of(site.objects(inputs=(url,)).version, url)
    assert (missing.code, missing.subcode) == (13, errno.ENOENT)
    assert f"{url}: the server answered 404 NoSuchKey" in missing.reason
    (site.directory / "secret").write_text("wrong")
    assert "403 SignatureDoesNotMatch" in failure_of(site.objects(inputs=(url,)).version, url).reason
    (site.directory / "secret").write_text("[default]\naws_secret_access_key = hidden")
    unusable = failure_of(site.objects(inputs=(url,)).version, url).reason
    assert "must hold the key alone" in unusable and "hidden" not in unusable
    (site.directory / "secret").write_text(s3.SECRET)
    site.server.hook = lambda method, query: (503, "ServiceUnavailable")
    assert failure_of(site.objects(inputs=(url,)).version, url).cause is Cause.URL_OUTAGE


def test_another_service_is_called_over_https_and_its_certificate_is_checked(site, monkeypatch):
    certificate, key = certificates.make(site.directory)
    with s3.serve(certificates.server_context(certificate, key)) as other:
        url, other.objects["/data/a b"] = f"s3://127.0.0.1:{other.server_port}/data/a b", b"elsewhere"
        refused = failure_of(site.objects(inputs=(url,)).version, url)
        assert refused.code == 13 and "certificate is not trusted" in refused.reason
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        signed_objects._session.cache_clear()
        assert download(site.objects(inputs=(url,)), url) == b"elsewhere"


def test_an_upload_at_another_service_is_aborted_by_its_owners_process(site, monkeypatch):
    certificate, key = certificates.make(site.directory)
    monkeypatch.setattr(SignedObjects, "_send", lambda *_: pytest.fail("the broker called the job's host"))
    with s3.serve(certificates.server_context(certificate, key)) as other:
        abort = S3Call("abort", f"s3://127.0.0.1:{other.server_port}/data/a b", upload="a+b/c=")
        files = Files(str(site.directory), s3=KEYS, output_destination=abort.url)
        arguments = abort, AskingJob("1.0", OWNER, files), Progress()
        other.uploads[abort.upload] = {"1": b"part"}
        assert "SSLCertVerificationError" in failure_of(site.home.abort_upload, *arguments).detail
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        site.home.abort_upload(*arguments)
        assert other.uploads == {}
        other.hook = lambda method, query: (404, "NoSuchUpload")
        site.home.abort_upload(*arguments)
        other.hook = lambda method, query: (403, "AccessDenied")
        assert "answered 403" in failure_of(site.home.abort_upload, *arguments).detail


@pytest.mark.parametrize(
    "call",
    [
        S3Call("get", "s3://data/other"),
        S3Call("put", "s3://data/in"),
        S3Call("get", "s3://data/out/x"),
        S3Call("put", "s3://data/outer"),
        S3Call("put", "s3://data/out/../in"),
        S3Call("abort", "s3://data/in", upload="1"),
    ],
)
def test_only_what_the_job_names_is_signed(site, call):
    sign = site.signer(inputs=("s3://data/in",), output_destination="s3://data/out")
    assert failure_of(sign, (call,)).subcode == errno.EACCES


@pytest.mark.parametrize(
    ("verb", "path", "allowed"),
    [
        ("get", "data/a/x", True),
        ("get", "dotted.name/x", True),
        ("put", f"results/{OWNER}/x", True),
        ("get", "data/ab/x", False),
        ("get", "data/a/../b/x", False),
        ("get", "data/b/x", False),
        ("put", "data/a/x", False),
        ("get", f"results/{OWNER}/x", False),
        ("put", "results/bob/x", False),
        ("get", "own/jobs/in/1", False),
        ("get", "data:443/a/x", False),
    ],
)
def test_a_job_without_keys_is_signed_for_only_within_its_owners_grants(site, verb, path, allowed):
    grants = f"{OWNER} read s3://data/a s3://dotted.name s3://own; bob read s3://data/b; * write s3://results/{{owner}}"
    url = f"s3://{path}"
    sign = site.signer(S3Access(), grants, inputs=(url,), stdout=url)
    if allowed:
        assert "Credential=BROKER%2F" in sign((S3Call(verb, url),)).urls[0]
    else:
        assert url in failure_of(sign, (S3Call(verb, url),)).reason


@pytest.mark.parametrize(
    ("url", "region", "expected"),
    [
        ("s3://data/a b", "eu-west-3", "https://data.s3.eu-west-3.amazonaws.com/a%20b"),
        ("s3://a.b.s3.eu-west-3.amazonaws.com/x", "eu-west-3", "https://s3.eu-west-3.amazonaws.com/a.b/x"),
        ("s3://Old_Name/x", "us-east-2", "https://s3.us-east-2.amazonaws.com/Old_Name/x"),
        ("s3://minio.example.org:9000/data/x+y", "", "https://minio.example.org:9000/data/x%2By"),
        ("gs://data/x", "", "https://storage.googleapis.com/data/x"),
    ],
)
def test_each_of_htcondors_forms_has_its_host(site, monkeypatch, url, region, expected):
    """Signing calls nothing."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    signer, keys = signing.Signer(AwsAccount("us-east-1")), signing.Keys("id", "secret", None)
    assert signer.sign(S3Call("get", url), locate(url, True), region, keys, 60).partition("?")[0] == expected
