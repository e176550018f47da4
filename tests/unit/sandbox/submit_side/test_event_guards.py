import pytest

from ec2e.condor import eventlog
from ec2e.protocol.events import Aborted, Executed, Held
from ec2e.protocol.source import Log
from ec2e.protocol.work import Resources
from ec2e.sandbox.submit_side import event_log

RELEASE = b"013 (007.001.000) 2026-01-01 00:00:00 Job was released.\n\tvia condor_release\n...\n"
START = Executed(1, "i-1", "m7i.large", 1, Resources())
HOLD = Held(2, "via condor_hold", 1, 0, unless_released=True)


def write(path, *events, format="text"):
    records = {
        eventlog.render(job, event, Log("", format)): eventlog.guard(job, event) for job, event in events
    }
    event_log.append(
        str(path), list(records), False, {text: guard for text, guard in records.items() if guard}
    )


@pytest.mark.parametrize("format", ["text", "xml", "json"])
def test_a_job_that_has_an_abort_event_gets_no_second(tmp_path, format):
    log = tmp_path / "log"
    write(log, ("7.1", Aborted(1, "first")), ("7.10", START), format=format)
    write(log, ("7.1", Aborted(2, "again")), ("7.10", Aborted(2, "lost")), format=format)
    assert [log.read_text().count(word) for word in ("first", "again", "lost")] == [1, 0, 1]


def test_a_hold_is_left_out_once_its_release_is_in_the_log(tmp_path):
    log = tmp_path / "log"
    write(log, ("7.1", START))
    log.write_bytes(log.read_bytes() + RELEASE)
    write(log, ("7.1", HOLD))
    assert "Job was held" not in log.read_text()


def test_the_release_of_an_earlier_hold_hides_nothing(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(RELEASE)
    write(log, ("7.1", START), ("7.1", HOLD))
    assert "Job was held" in log.read_text()
