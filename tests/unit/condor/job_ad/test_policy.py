import pytest

from ec2e.condor.job_ad.policy import Policy
from ec2e.protocol.source import Act, Judge, Verdict
from tests.unit.condor.samples import ad

NOW = 1000


def running(**sources):
    return ad(JobStatus=2, ShadowBday=900, JobCurrentStartExecutingDate=910, **sources)


def said(name, source, outcome="TRUE"):
    return f"The job attribute {name} expression '{source}' evaluated to {outcome}"


@pytest.mark.parametrize(
    ("sources", "verdict"),
    [
        ({"PeriodicHold": "Unset > 1", "AllowedJobDuration": 101, "AllowedExecuteDuration": 90}, None),
        (
            {"AllowedJobDuration": 100, "PeriodicHold": "true"},
            Verdict(Act.HOLD, "The job exceeded allowed job duration of 01:40", 46),
        ),
        (
            {"AllowedExecuteDuration": 3},
            Verdict(Act.HOLD, "The job exceeded allowed execute duration of 00:03", 47),
        ),
        (
            {"PeriodicVacate": "true", "PeriodicHold": "true"},
            Verdict(Act.REQUEUE, said("PeriodicVacate", "true"), 1000),
        ),
        ({"TimerRemove": 999, "PeriodicHold": "true"}, Verdict(Act.REMOVE, said("TimerRemove", 999), 3)),
        ({"TimerRemove": "Unset"}, Verdict(Act.HOLD, said("TimerRemove", "Unset", "UNDEFINED"), 5)),
        (
            {"PeriodicHold": 1, "PeriodicHoldReason": '"why"', "PeriodicHoldSubCode": 7, "PeriodicRemove": 1},
            Verdict(Act.HOLD, "why", 3, 7),
        ),
    ],
)
def test_periodic_policy_has_the_shadows_order_and_words(sources, verdict):
    assert Policy({}).periodic(running(**sources), NOW) == verdict


def test_wall_clock_time_includes_the_current_run_once():
    job = running(RemoteWallClockTime=50.0, PeriodicRemove="RemoteWallClockTime > 150")
    assert [bool(Policy({}).periodic(job, now)) for now in (NOW, NOW, NOW + 1)] == [False, False, True]


def test_named_system_rules_come_before_the_plain_one():
    config = {
        "SYSTEM_PERIODIC_HOLD": "JobStatus == 2",
        "SYSTEM_PERIODIC_HOLD_NAMES": "broken, big",
        "SYSTEM_PERIODIC_HOLD_BROKEN": "1 +",
        "SYSTEM_PERIODIC_HOLD_BIG": "Big",
        "SYSTEM_PERIODIC_HOLD_BIG_REASON": 'strcat(Owner, " is big")',
        "SYSTEM_PERIODIC_HOLD_BIG_SUBCODE": "4",
    }
    plain = "The system macro SYSTEM_PERIODIC_HOLD expression 'JobStatus == 2' evaluated to TRUE"
    assert Policy(config).periodic(running(Big="true"), NOW) == Verdict(Act.HOLD, "alice is big", 26, 4)
    assert Policy(config).periodic(running(), NOW) == Verdict(Act.HOLD, plain, 26)


@pytest.mark.parametrize(
    ("sources", "act"),
    [
        ({}, Act.COMPLETE),
        ({"OnExitRemove": "Unset"}, Act.COMPLETE),
        ({"OnExitRemove": "ExitCode == 0"}, Act.REQUEUE),
        ({"OnExitRemove": "false", "OnExitHold": "ExitCode == 7"}, Act.HOLD),
        ({"OnExitRemove": "false", "PeriodicRemove": "true"}, Act.COMPLETE),
        ({"PeriodicHold": "Tries == 5"}, Act.COMPLETE),
        ({"OnExitHold": "Tries == 5"}, Act.HOLD),
    ],
)
def test_exit_policy_sees_the_figures_and_leaves_the_ad_as_it_was(sources, act):
    job = running(Tries=4, **sources)
    assert Policy({}).at_exit(job, Judge("1.0", {"ExitCode": 7}, {"Tries": 5}), NOW).act is act
    assert (job.integer("Tries"), job.has("ExitCode")) == (4, False)
