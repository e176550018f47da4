"""The submit host's answers to a job's questions: the JobServices port."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from ec2e.as_user.helper import Helper
from ec2e.aws.signed_objects import SignedObjects, proxies_and_bundle
from ec2e.aws.signing import Keys, Signer
from ec2e.protocol import credentials, s3_urls
from ec2e.protocol.chirp import ChirpAnswer, FileCall, Look
from ec2e.protocol.credentials import CredentialsQuestion, Secrets
from ec2e.protocol.failures import Cause, Fault, Response, fault
from ec2e.protocol.ports import AskingJob, HomeAnswer, HomeQuestion, Progress
from ec2e.protocol.s3_urls import Location, S3Call, SignedUrls, SignQuestion
from ec2e.protocol.shared_paths import PackSecretQuestion
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Delegation, Files, S3Access, Work
from ec2e.sandbox.format import rules
from ec2e.sandbox.submit_side.chirp_files import ChirpFile, LookForChirp
from ec2e.sandbox.submit_side.owner_tasks import ReadSecret
from ec2e.sandbox.submit_side.url_aborts import AbortAtHost
from ec2e.services.delegation import delegate
from ec2e.store.pack_sealing import SiteSecret
from ec2e.system.read_record import ReadRecord

T = TypeVar("T")
_FILE_NAME = re.compile(r"[\w@+=-][\w.@+=-]*")


class HomeServices:
    def __init__(
        self,
        helper: Helper,
        signer: Signer,
        site_bucket: str,
        secret: SiteSecret,
        reads: ReadRecord,
        secrets_of: Callable[[str], tuple[str, ...]] = lambda account: (),
    ) -> None:
        self._secret, self._reads, self._secrets_of = secret, reads, secrets_of
        self._helper, self._signer, self._site_bucket = helper, signer, site_bucket

    def check(self, work: Work, progress: Progress) -> None:
        self._secrets(work.owner, work.files, progress, renewal=False)
        if (access := work.files.s3) and access.has_keys:
            inputs = rules.signed_inputs(work.files)
            targets = inputs or list(filter(s3_urls.is_s3, rules.output_urls(work.files)))
            for url in targets[:1]:
                self._keys(work.owner, work.files, access, S3Call("get" if inputs else "put", url), progress)

    def answer(self, question: HomeQuestion, asker: AskingJob, progress: Progress) -> HomeAnswer:
        match question:
            case SignQuestion(calls):
                return self._sign(calls, asker, progress)
            case CredentialsQuestion(renewal):
                return self._secrets(asker.owner, asker.files, progress, renewal)
            case PackSecretQuestion():
                return self._secret.keys_of(asker.owner).secret
            case FileCall():
                return self.call(question, 0, asker, progress)

    def abort_upload(self, abort: S3Call, asker: AskingJob, progress: Progress) -> None:
        def sign(calls: tuple[S3Call, ...]) -> SignedUrls:
            return self._sign((abort,), asker, progress)  # It has the region in which the upload began.

        files = asker.files
        if s3_urls.locate(abort.url, bool(files.s3 and files.s3.has_keys)).is_at_aws_or_google:
            return SignedObjects(sign, lambda moved: False, progress.cancelled).abort(abort)
        (signed,) = sign((abort,)).urls
        order = AbortAtHost(abort.url, signed, *proxies_and_bundle(signed))
        with self._helper.start(files.account or asker.owner, order, progress, files.group) as task:
            task.wait()

    def look(self, call: FileCall, doubt: Look | None, asker: AskingJob, progress: Progress) -> Look:
        return self._as_owner(LookForChirp(asker.files, call, doubt), Look, asker, progress)

    def call(self, call: FileCall, made: int, asker: AskingJob, progress: Progress) -> ChirpAnswer:
        answer = self._as_owner(ChirpFile(asker.files, call, made), ChirpAnswer, asker, progress)
        if call.verb == "read" and not answer.errno:
            path = os.path.join(os.fsencode(asker.files.iwd), call.path)
            self._reads.add(asker.job, asker.files.account or asker.owner, "chirp", [path])
        return answer

    def _as_owner(
        self, order: LookForChirp | ChirpFile, answer: type[T], asker: AskingJob, progress: Progress
    ) -> T:
        account, group = asker.files.account or asker.owner, asker.files.group
        order = replace(order, secrets=self._secrets_of(account))
        with self._helper.start(account, order, progress, group, order.call.path) as task:
            return task.answer(answer)

    def _sign(self, calls: tuple[S3Call, ...], asker: AskingJob, progress: Progress) -> SignedUrls:
        access = asker.files.s3 or S3Access()
        located = list(self._locate(calls, asker, access))
        keys = self._keys(asker.owner, asker.files, access, calls[0], progress) if access.has_keys else None
        urls = []
        for call, location in zip(calls, located, strict=True):
            with _blaming(call):
                region = call.region or location.region or access.region
                urls.append(self._signer.sign(call, location, region, keys, asker.signature_seconds))
        return SignedUrls(tuple(urls), asker.signature_seconds)

    def _locate(self, calls: tuple[S3Call, ...], asker: AskingJob, access: S3Access) -> Iterator[Location]:
        """An instance is not trusted, so it gets no signature for a URL that its job does not name."""
        inputs = set(rules.signed_inputs(asker.files))
        targets = {url.rstrip("/") for url in rules.output_urls(asker.files) if s3_urls.is_s3(url)}
        for call in calls:
            with _blaming(call):
                is_output = not targets.isdisjoint([call.url, *rules.parents(call.url)])
                if not asker.files.s3 or not (is_output if call.writes else call.url in inputs):
                    raise ValueError("the job's transfer commands do not name it")
                location = s3_urls.locate(call.url, access.has_keys)
                if not access.has_keys:
                    s3_urls.check_granted(location, asker.owner, call.writes, asker.grants)
                    if location.bucket == self._site_bucket:
                        raise ValueError("EC2E_BUCKET holds every owner's jobs, so no grant reaches into it")
            yield location

    def _keys(self, owner: str, files: Files, access: S3Access, call: S3Call, progress: Progress) -> Keys:
        def read(command: str, path: str) -> str:
            if not path:
                raise ValueError(f"the job has no {command}")
            try:
                text = self._read(owner, files, path, progress)
            except Fault as error:
                if error.failure.cause is not Cause.INPUT:
                    raise
                raise ValueError(f"its {command} cannot be used: {error.failure.detail}") from None
            # As in HTCondor, the space around a key is ignored. So is the mark that some editors put first.
            words = text.removeprefix(b"\xef\xbb\xbf").split()
            if len(words) != 1 or not words[0].isascii() or b"\0" in text:
                raise ValueError(f"its {command}, {path}, must hold the key alone, as plain text")
            return words[0].decode()

        with _blaming(call):
            return Keys(
                read("aws_access_key_id_file", access.key_id_file),
                read("aws_secret_access_key_file", access.secret_file),
                read("+EC2SessionToken", access.session_token_file) if access.session_token_file else None,
            )

    def _secrets(self, owner: str, files: Files, progress: Progress, renewal: bool) -> Secrets:
        found: dict[str, bytes] = {}
        if not (wanted := files.credentials):
            return Secrets(found)
        for name, path in rules.sealed_files(files).items():
            with _skipping_holds(renewal):
                secret = self._read(owner, files, path, progress)
                terms = wanted.delegation if path == files.proxy else None
                found[name] = _delegated(secret, path, terms) if terms else secret
        for service in wanted.services:
            with _skipping_holds(renewal):
                token = _access_token(wanted.credd_directory, owner, service)
                found[f"{credentials.DIRECTORY}/{service}.use"] = token
        return Secrets(found)

    def _read(self, owner: str, files: Files, path: str, progress: Progress) -> bytes:
        path = os.path.join(files.iwd, path)
        with self._helper.start(files.account or owner, ReadSecret(path), progress, files.group) as task:
            if secret := task.answer(bytes):
                return secret
        raise fault(Cause.INPUT, f"{path} is empty", errno.ENODATA)


def _access_token(directory: str, owner: str, service: str) -> bytes:
    """Reads it from the credd's directory, as the shadow does. No user can write there.

    Only SERVICE.use is ever opened. The refresh token is beside it, in SERVICE.top.
    """
    if not directory:
        raise fault(Cause.TOKEN, f"{service}: the submit host has no SEC_CREDENTIAL_DIRECTORY_OAUTH")
    if not (_FILE_NAME.fullmatch(owner) and _FILE_NAME.fullmatch(service)):
        raise fault(Cause.TOKEN, f"{service} is not the name of a service")
    try:
        with open(os.path.join(directory, owner, f"{service}.use"), "rb") as file:
            token = file.read(credentials.MAX_BYTES + 1)
    except OSError as error:
        raise fault(Cause.TOKEN, f"the credd has no {service} token for {owner}: {error.strerror}") from None
    if len(token) > credentials.MAX_BYTES:
        raise fault(Cause.TOKEN, f"the {service} token for {owner} cannot be used. {credentials.TOO_LARGE}")
    # A provider's whole reply may have been stored, with the refresh token in it.
    with contextlib.suppress(ValueError):
        if isinstance(fields := json.loads(token), dict) and fields.pop("refresh_token", None):
            return json.dumps(fields).encode()
    return token


def _delegated(proxy: bytes, path: str, terms: Delegation) -> bytes:
    try:
        return delegate(proxy, terms)
    except ValueError as error:
        raise fault(Cause.INPUT, f"the proxy {path} cannot be delegated: {error}", errno.EINVAL) from None


@contextlib.contextmanager
def _blaming(call: S3Call) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise fault(*s3_urls.blame(call.url, call.writes, str(error)), errno.EACCES) from None


@contextlib.contextmanager
def _skipping_holds(skip: bool) -> Iterator[None]:
    """A credential may be missing for a moment while it is renewed. The job then keeps the one it has."""
    try:
        yield
    except Fault as error:
        if not skip or error.failure.response is not Response.HOLD:
            raise
