import pytest
from hypothesis import given
from hypothesis import strategies as st

from ec2e.condor.expressions import Ad
from ec2e.condor.schedd import ad_copies
from ec2e.condor.schedd.ad_copies import AdCopies
from ec2e.condor.schedd.queue_log import QueueLog

NEW_JOB = b'105\n101 01.-1 Job Machine\n101 1.0 Job Machine\n103 01.-1 Cmd "a"\n103 1.0 ProcId 0\n106\n'


class Followed:
    def __init__(self, directory):
        self._path = directory / "job_queue.log"
        self._path.write_bytes(b"")
        self._log, self.copies = QueueLog(str(self._path)), AdCopies()

    def write(self, text):
        with self._path.open("ab") as file:
            file.write(text)
        for changes in self._log.read():
            self.copies.follow(changes, self._log.in_transaction)

    def source(self, name, job="1.0"):
        """None if the schedd would have to be asked."""
        return (ad := self.copies.read(job)) and ad.source(name)


@pytest.fixture
def log(tmp_path):
    return Followed(tmp_path)


def test_a_jobs_own_value_hides_its_clusters_until_it_is_deleted(log):
    log.write(NEW_JOB + b'103 1.0 CMD "b"\n103 01.-1 Cmd "c"\n')
    assert log.source("Cmd") == '"b"'
    log.write(b"104 1.0 cmd\n")
    assert log.source("Cmd") == '"c"'
    log.write(b"102 1.0\n")
    assert log.source("Cmd") is None


@given(st.integers(1, 40))
def test_half_a_transaction_is_never_seen(tmp_path_factory, cut):
    log, edit = Followed(tmp_path_factory.mktemp("log")), b"105\n103 1.0 First 1\n103 1.0 Second 2\n106\n"
    log.write(NEW_JOB + edit[:cut])
    assert (log.source("First"), log.source("Second")) in {("undefined",) * 2, (None, None), ("1", "2")}
    log.write(edit[cut:])
    assert (log.source("First"), log.source("Second")) == ("1", "2")


@pytest.mark.parametrize("value", [b'"caf\xe9"', b"1 +", b'"%b"' % (b"x" * (3 << 20))], ids=range(3))
def test_a_value_that_cannot_be_copied_leaves_the_job_to_the_schedd(log, value):
    log.write(NEW_JOB + b"103 1.0 Odd %b\n" % value)
    assert log.source("Cmd") is None


def test_backslashes_are_read_as_the_schedd_wrote_them(log):
    log.write(NEW_JOB + b'103 1.0 Odd "a\\n \\" c:\\"\n103 1.0 Next 1\n')
    assert (log.copies.read("1.0").text("Odd"), log.source("Next")) == ('a\\n " c:\\', "1")


@pytest.mark.parametrize(
    "value",
    [
        b'1; Owner = "bob"',
        b"""'x\\'; Owner = "bob"; //'""",
        b'"a\\\\"; Owner = "bob"; //"',
        b'1]; [Owner = "bob"',
    ],
)
def test_no_value_can_set_another_attribute(log, value):
    log.write(NEW_JOB + b'103 01.-1 Owner "alice"\n103 1.0 Odd %b\n' % value)
    assert log.source("Owner") in ('"alice"', None)


def test_secrets_are_left_out_as_a_query_leaves_them_out(log):
    log.write(NEW_JOB + b'103 1.0 ClaimId "s"\n103 1.0 TransferKey "s"\n103 1.0 _condor_privX "s"\n')
    assert '"s"' not in log.copies.read("1.0").sources().values()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (b'103 1.0 Cmd "b"', '"b"'),
        (b"103 01.-1 JobMaterializeNextProcId 7", '"a"'),
        (b"104 1.0 Cmd", None),
        (b'103 01.-1 Cmd "b"', None),
    ],
)
def test_a_queried_ad_is_followed_until_it_matters_what_is_its_clusters(log, change, expected):
    log.copies.keep("1.0", Ad.of({"Cmd": '"a"'}))
    log.write(change + b"\n")
    assert log.source("Cmd") == expected


def test_other_jobs_push_out_every_copy_but_a_pinned_one_and_its_cluster(log, monkeypatch):
    monkeypatch.setattr(ad_copies, "SPARE_BYTES", 5000)
    log.write(NEW_JOB + b"101 1.1 Job Machine\n")
    log.copies.pin("1.0", True)
    log.write(b"".join(b"101 0%d.-1 Job Machine\n101 %d.0 Job Machine\n" % (n, n) for n in range(2, 50)))
    assert [log.source("Cmd", job) for job in ("1.0", "1.1", "2.0")] == ['"a"', None, None]
