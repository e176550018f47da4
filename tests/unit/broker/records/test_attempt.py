import pytest

from ec2e.broker.records import Attempt, AttemptState
from ec2e.broker.records.attempt import AttemptTable
from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.messages import AttemptStatus, Stage, Usage
from ec2e.protocol.work import Resources


@pytest.fixture
def attempts():
    table = AttemptTable(pytest.fail)
    table.put("a", Attempt("a", "1.0", "alice", "", "ec2", "i-1", "m.large", Resources(1), 1.0))
    return table


def report(attempts, stage, **fields):
    return attempts.follow(AttemptStatus("a", stage, **fields), 2.0)


def test_reports_take_an_attempt_to_its_result(attempts):
    assert attempts["a"].state is AttemptState.SENT
    assert report(attempts, Stage.TAKEN).state is AttemptState.TAKEN
    assert report(attempts, Stage.RUNNING, slot=1).state is AttemptState.RUNNING
    assert report(attempts, Stage.ENDED, slot=1, has_result=True).state is AttemptState.FINISHED


def test_no_report_moves_an_attempt_back(attempts):
    report(attempts, Stage.RUNNING, slot=1)
    assert report(attempts, Stage.TAKEN).state is AttemptState.RUNNING
    attempts.cancel("a")
    assert report(attempts, Stage.RUNNING, slot=1).state is AttemptState.STOPPING


@pytest.mark.parametrize(("cause", "counts"), [(None, False), (Cause.SICK, False), (Cause.INPUT, True)])
def test_an_attempt_that_never_started_is_a_try_only_if_the_job_was_at_fault(attempts, cause, counts):
    report(attempts, Stage.TAKEN)
    ended = report(attempts, Stage.ENDED, failure=cause and Failure(cause, ""))
    assert (ended.state, ended.taken) == (AttemptState.FAILED, counts)


def test_a_result_shows_that_an_unreported_attempt_ran(attempts):
    attempts.end("a", 2.0, None, may_have_result=True)
    found = attempts.found_result("a", Usage(wall=5))
    assert (found.state, found.taken, found.slot) == (AttemptState.FINISHED, True, 1)


def test_forgetting_an_attempt_that_may_be_running_is_illegal(attempts):
    with pytest.raises(pytest.fail.Exception, match="attempt a may not go from sent to nothing"):
        attempts.drop("a")
