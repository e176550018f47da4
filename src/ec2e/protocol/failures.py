"""The one table of failures: what each cause leads to, its hold code, and its sentence."""

import enum
from typing import NamedTuple

import msgspec

MAX_DETAIL = 2000


class Response(enum.Enum):
    HOLD = "hold"
    RETRY = "retry"  # held after EC2E_MAX_ATTEMPTS
    RERUN = "rerun"  # nobody's fault, so it uses up no attempt
    WAIT = "wait"  # held after EC2E_MAX_WAIT


class Cause(enum.Enum):
    """The values are stored, and travel in messages, so they never change."""

    CANNOT_START = "cannot-start"
    CANNOT_OPEN_OUTPUT = "cannot-open-output"
    CANNOT_OPEN_INPUT = "cannot-open-input"
    OUTPUT = "output"
    INPUT = "input"
    IWD = "iwd"
    USER_LOG = "user-log"
    ACCOUNT = "account"
    INPUT_TOO_LARGE = "input-too-large"
    OUTPUT_TOO_LARGE = "output-too-large"
    MEMORY = "memory"
    CONTAINER = "container"
    CHECKPOINT = "checkpoint"
    UNSUPPORTED = "unsupported"
    REQUIREMENTS = "requirements"
    TOO_LARGE = "too-large"
    NOT_ALLOWED = "not-allowed"
    RUNTIME = "runtime"
    BAD_RESULT = "bad-result"
    INTERNAL = "internal"
    SETTING = "setting"
    BOOT = "boot"
    OUTAGE = "outage"
    CREDENTIALS = "credentials"
    THROTTLED = "throttled"
    CAPACITY = "capacity"
    QUOTA = "quota"
    LOST = "lost"
    RECLAIMED = "reclaimed"
    SHUT_DOWN = "shut-down"
    DISK = "disk"
    UNKNOWN = "unknown"
    IMAGE_TOO_OLD = "image-too-old"
    STALLED = "stalled"
    SICK = "sick-instance"
    GROUP = "group"
    SHARED_LIMIT = "shared-limit"
    SHARED_FILE_CHANGED = "shared-file-changed"
    PROJECT = "project"
    COST_CAP = "cost-cap"
    BUDGET = "budget"
    ALLOWANCE = "allowance"
    DEADLINE = "deadline"
    NO_DEADLINE = "no-deadline"
    INTERNET_CAP = "internet-cap"
    PRICE = "price"
    EXPIRED = "expired"
    RESERVED = "reserved"
    UNVERIFIED = "unverified"
    NO_PROGRESS = "no-progress"
    TOKEN = "token"
    WRAPPER = "job-wrapper"
    UNANSWERED = "unanswered"
    URL_OUTAGE = "url-outage"
    INPUT_GONE = "input-gone"
    UPGRADED = "upgraded"
    SHARED_WRITE = "shared-write"
    SESSION_LOST = "session-lost"
    OUT_OF_REACH = "out-of-reach"
    CONCURRENCY = "concurrency"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """A later release may send a cause that this one lacks. The rest of its message still counts."""
        return cls.UNKNOWN


class Row(NamedTuple):
    response: Response
    code: int
    subcode: int | None  # None: the errno, or whatever else a local pool gives
    sentence: str


HOLD, RETRY, RERUN, WAIT = Response

TABLE: dict[Cause, Row] = {
    # These also happen on a local pool, and keep HTCondor's codes.
    Cause.TOKEN: Row(HOLD, 4, 0, "Job credentials are not available: {}"),
    Cause.CANNOT_START: Row(HOLD, 6, None, "{}"),
    Cause.CANNOT_OPEN_OUTPUT: Row(HOLD, 7, None, "{}"),
    Cause.CANNOT_OPEN_INPUT: Row(HOLD, 8, None, "{}"),
    Cause.OUTPUT: Row(HOLD, 12, None, "Transfer output files failure: {}"),
    Cause.SHARED_WRITE: Row(
        HOLD, 12, None, "A write to the shared paths failed, so a release runs the job again: {}"
    ),
    Cause.INPUT: Row(HOLD, 13, None, "Transfer input files failure: {}"),
    Cause.IWD: Row(HOLD, 14, None, "Cannot access initial working directory {}"),
    Cause.USER_LOG: Row(HOLD, 22, None, "Failed to initialize user log to {}"),
    Cause.ACCOUNT: Row(HOLD, 23, 0, "Cannot act as the job's owner: {}"),
    Cause.INPUT_TOO_LARGE: Row(HOLD, 32, 0, "Transfer input files failure: {}"),
    Cause.OUTPUT_TOO_LARGE: Row(HOLD, 33, 0, "Transfer output files failure: {}"),
    Cause.MEMORY: Row(HOLD, 34, 0, "Job has gone over its memory limit: {}. Raise request_memory"),
    Cause.DISK: Row(HOLD, 34, 104, "Job has gone over its disk limit: {}. Raise request_disk"),
    Cause.CONTAINER: Row(HOLD, 35, 0, "Cannot run the job's container: {}"),
    Cause.CHECKPOINT: Row(HOLD, 36, None, "Failed to transfer the checkpoint: {}"),
    Cause.GROUP: Row(HOLD, 49, 0, "Cannot install the job's primary_unix_group: {}"),
    # 37: the job's owner can fix it.
    Cause.UNSUPPORTED: Row(HOLD, 37, 1, "EC2E cannot run this job: {}"),
    Cause.REQUIREMENTS: Row(HOLD, 37, 2, "No EC2 slot meets the job's requirements: {}"),
    Cause.TOO_LARGE: Row(HOLD, 37, 3, "No allowed instance type fits the job: {}"),
    Cause.NOT_ALLOWED: Row(HOLD, 37, 4, "The job may not use this route: {}"),
    Cause.RUNTIME: Row(HOLD, 37, 5, "The job ran longer than EC2E_MAX_RUNTIME: {}"),
    Cause.SHARED_LIMIT: Row(HOLD, 37, 6, "The job went over a limit of the shared paths: {}"),
    Cause.SHARED_FILE_CHANGED: Row(RETRY, 37, 7, "An input changed while the job was reading it: {}"),
    Cause.OUT_OF_REACH: Row(HOLD, 37, 8, "A path on the submit host is out of the job's reach: {}"),
    Cause.PROJECT: Row(HOLD, 37, 20, "The job cannot be charged to a project: {}"),
    Cause.COST_CAP: Row(HOLD, 37, 21, "The job has reached its owner's cap, by estimate: {}"),
    Cause.INTERNET_CAP: Row(HOLD, 37, 29, "The job sent more to the internet than EC2E_MAX_INTERNET_GB: {}"),
    Cause.PRICE: Row(HOLD, 37, 22, "Moving the job's data would pass a limit, by estimate: {}"),
    Cause.EXPIRED: Row(HOLD, 37, 23, "Deleted from S3, since a limit no longer pays for the storage: {}"),
    # 38: EC2E itself.
    Cause.BAD_RESULT: Row(RETRY, 38, 1, "Data in transit was damaged or not valid: {}"),
    Cause.INTERNAL: Row(RETRY, 38, 2, "EC2E failed unexpectedly: {}"),
    Cause.UNKNOWN: Row(RETRY, 38, 3, "The instance reported a failure that this release does not know: {}"),
    # 39: the admin can fix it.
    Cause.SETTING: Row(HOLD, 39, 1, "The EC2 route is misconfigured: {}"),
    Cause.BOOT: Row(HOLD, 39, 2, "Instances of this route fail to boot: {}"),
    Cause.IMAGE_TOO_OLD: Row(HOLD, 39, 3, "The route's image is too old for this job: {}"),
    Cause.WRAPPER: Row(RETRY, 39, 4, "The route's job wrapper failed: {}"),
    Cause.BUDGET: Row(RERUN, 39, 5, "Evicted to keep within a budget: {}"),
    Cause.CONCURRENCY: Row(RERUN, 39, 6, "Evicted, since other jobs took the rest of concurrency limit {}"),
    # 40 and 41: AWS or a file server cannot be reached, or says no for now.
    Cause.OUTAGE: Row(WAIT, 40, 1, "AWS is not answering: {}"),
    Cause.CREDENTIALS: Row(WAIT, 40, 2, "AWS no longer accepts the broker's credentials: {}"),
    Cause.STALLED: Row(WAIT, 40, 3, "A file transfer has stalled on the submit host: {}"),
    Cause.UNANSWERED: Row(WAIT, 40, 4, "The submit host has not sent {}"),
    Cause.URL_OUTAGE: Row(WAIT, 40, 5, "The server of one of the job's S3 URLs keeps failing: {}"),
    Cause.THROTTLED: Row(WAIT, 41, 1, "AWS is throttling requests: {}"),
    Cause.CAPACITY: Row(WAIT, 41, 2, "EC2 has no capacity: {}"),
    Cause.QUOTA: Row(WAIT, 41, 3, "An AWS quota is used up: {}"),
    Cause.UNVERIFIED: Row(WAIT, 41, 4, "AWS is still verifying the account: {}"),
    Cause.NO_PROGRESS: Row(WAIT, 41, 5, "Instances end before they start a job: {}"),
    Cause.NO_DEADLINE: Row(WAIT, 41, 6, "Launches wait, since AWS gives instances no deadline: {}"),
    Cause.RESERVED: Row(WAIT, 41, 20, "The broker has yet to reserve its share of a budget: {}"),
    # 42: the instance went away under the job.
    Cause.LOST: Row(RETRY, 42, 1, "The attempt was lost: {}"),
    Cause.INPUT_GONE: Row(RETRY, 42, 1, "The attempt was lost: {} is no longer in S3"),
    Cause.SHUT_DOWN: Row(RETRY, 42, 2, "The instance was shut down: {}"),
    Cause.RECLAIMED: Row(RERUN, 42, 3, "EC2 reclaimed the spot instance: {}"),
    Cause.SICK: Row(RERUN, 42, 4, "The instance was taken out of service: {}"),
    Cause.UPGRADED: Row(RERUN, 42, 5, "EC2E was upgraded, and cannot answer the job's calls from {}"),
    Cause.SESSION_LOST: Row(RERUN, 42, 6, "The submit host lost the job's locks or writes: {}"),
    Cause.ALLOWANCE: Row(RERUN, 42, 7, "The instance's allowance ran out before the broker renewed it: {}"),
    Cause.DEADLINE: Row(RERUN, 42, 8, "The instance's deadline came before the broker could move it: {}"),
}


def one_line(text: str, limit: int = MAX_DETAIL) -> str:
    """Text that is safe in an ad, an event log, a mail header and a terminal."""
    if (text := text[:limit]).isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


class Failure(msgspec.Struct, frozen=True):
    cause: Cause
    detail: str  # names the thing at fault
    errno: int = 0
    missing: str = ""  # a file that the job needed, and that could not be found or reached

    def cleaned(self) -> "Failure":
        """The same failure, fit for an ad, though a process that is not trusted has reported it."""
        errno = self.errno if abs(self.errno) < 2**31 else 0
        return Failure(self.cause, one_line(self.detail), errno, one_line(self.missing))

    @property
    def response(self) -> Response:
        return TABLE[self.cause].response

    @property
    def code(self) -> int:
        return TABLE[self.cause].code

    @property
    def subcode(self) -> int:
        fixed = TABLE[self.cause].subcode
        return self.errno if fixed is None else fixed

    @property
    def reason(self) -> str:
        return TABLE[self.cause].sentence.format(one_line(self.detail))


class Fault(Exception):
    """How every port reports a failure that the table knows."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.reason


def fault(cause: Cause, detail: str, errno: int = 0) -> Fault:
    return Fault(Failure(cause, one_line(detail), errno))
