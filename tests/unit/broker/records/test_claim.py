import pytest
from msgspec.structs import replace

from ec2e.broker.records import Change, Phase
from ec2e.broker.records.claim import ClaimTable, Step, next_step
from ec2e.protocol.source import Act, Edit, SourceJob, Status, Verdict

JOB = SourceJob("1.0", "alice", "ec2", Status.IDLE, claimed=True)
EDIT = Edit(JOB.id, "stamp")


@pytest.fixture
def illegal():
    return []


@pytest.fixture
def claims(illegal):
    return ClaimTable(illegal.append)


def win(claims, then):
    claims.intend(JOB.id, Change(EDIT, then))
    claims.edit_won(JOB.id, Change(EDIT, then))


def test_a_job_that_waits_for_a_boot_is_staged_first_and_claimed_last(claims, illegal):
    phases = []
    claims.watch(lambda old, new: phases.append(new and new.phase.value))
    claims.open(JOB, Phase.PREPARING, "a")
    claims.staged(JOB.id)
    win(claims, claims.confirm(JOB.id))
    claims.place(JOB.id)
    win(claims, None)
    assert list(dict.fromkeys(phases)) == ["preparing", "prepared", "claiming", "ready", "placed", None]
    assert not illegal


def test_a_claim_that_is_confirmed_before_its_upload_has_ended_goes_on_staging(claims):
    claims.open(JOB, Phase.PREPARING, "a")
    assert claims.confirm(JOB.id) is Phase.STAGING


def test_a_lost_edit_ends_only_a_claim_that_it_was_to_take(claims):
    claims.open(JOB, Phase.CLAIMING, "a")
    claims.edit_lost(JOB.id)
    assert not claims
    claims.open(JOB, Phase.CLAIMING, "b")
    win(claims, Phase.STAGING)
    claims.intend(JOB.id, Change(EDIT, Phase.YIELDING))
    claims.edit_lost(JOB.id)
    assert (claims[JOB.id].phase, claims[JOB.id].change) == (Phase.STAGING, None)


def test_only_a_job_that_was_taken_from_the_schedd_has_to_be_given_back(claims):
    claims.open(JOB, Phase.PREPARING, "a")
    claims.release(JOB.id)
    assert not claims
    claims.open(JOB, Phase.CLAIMING, "b")
    win(claims, Phase.STAGING)
    claims.release(JOB.id)
    assert claims[JOB.id].phase is Phase.YIELDING


def test_placing_a_job_that_the_schedd_still_has_is_illegal(claims, illegal):
    claims.open(JOB, Phase.PREPARING, "a")
    claims.staged(JOB.id)
    claims.place(JOB.id)
    assert illegal == ["claim 1.0 may not go from prepared to placed"]


def test_each_step_wins_over_all_that_follow_it(claims):
    claim = replace(claims.open(JOB, Phase.CLAIMING, "a"), phase=Phase.PREPARED, change=Change(EDIT, None))
    job = replace(JOB, claimed=False, policy=Verdict(Act.REMOVE))
    facts = {"user_acted": True, "log_failed": True}
    steps = []
    for in_claim, in_job, in_facts in [
        ({}, {}, {}),
        ({"change": None}, {}, {}),
        ({"phase": Phase.YIELDING}, {}, {}),
        ({}, {"claimed": True}, {}),
        ({}, {}, {"user_acted": False}),
        ({"phase": Phase.PLACED}, {}, {}),
        ({}, {"policy": Verdict(Act.HOLD)}, {}),
        ({}, {"policy": None}, {}),
        ({}, {}, {"log_failed": False}),
        ({"phase": Phase.REDELIVERING}, {}, {}),
        ({"phase": Phase.STAGING}, {}, {}),
    ]:
        claim, job, facts = replace(claim, **in_claim), replace(job, **in_job), facts | in_facts
        steps.append(next_step(claim, job, **facts))
    assert steps == list(Step)
