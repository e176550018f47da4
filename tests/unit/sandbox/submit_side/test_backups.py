"""An output never destroys a file that the job was not sent, and what does not return is named."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.unit.sandbox.rig import tree
from tests.waiting import wait_for

CLOCK_REALTIME_COARSE = 5


def ran(rig, script="printf new >r", **commands):
    job, unpacked = rig.job(**{"keep_unsent": True} | commands).start(), time.time_ns()
    # Files are dated by a clock that lags by a tick, and no starter is as quick as this rig.
    wait_for(lambda: time.clock_gettime_ns(CLOCK_REALTIME_COARSE) > unpacked, "the clock's next tick")
    return job.run(script).upload()


@pytest.mark.parametrize(
    ("setup", "commands", "backup", "others"),
    [
        ("printf old >r", {}, "r.~1~", {"r": "new"}),
        ("printf old >r; printf 1 >r.~1~", {}, "r.~2~", {"r": "new", "r.~1~": "1"}),
        ("printf old >t; ln -s t r", {}, "t.~1~", {"t": "new", "r": "->"}),
        ("printf old >r; ln r hard", {}, "r.~1~", {"r": "new", "hard": "new"}),
        ("printf old >r; ln r r.~1~", {}, "r.~1~", {"r": "new"}),  # as a killed delivery leaves it
        ("printf old >r", {"outputs": ("r",)}, "r.~1~", {"r": "new"}),
        ("printf old >m", {"remaps": "r=m"}, "m.~1~", {"m": "new"}),
        ("mkdir o; printf old >o/r", {"output_directory": "o"}, "o/r.~1~", {"o": "/", "o/r": "new"}),
        (
            "mkdir in; printf sent >in/r; printf old >r",
            {"inputs": ("in/r",)},
            "r.~1~",
            {"r": "new", "in": "/", "in/r": "sent"},
        ),
    ],
)
def test_the_old_file_is_kept_once_however_often_the_result_is_delivered(
    rig, setup, commands, backup, others
):
    rig.setup(setup)
    job = ran(rig, **commands)
    for _ in range(2):
        collected = job.collect()
        assert (collected.failure, collected.backups) == (None, (backup,))
        assert tree(rig.iwd) == others | {backup: "old"}


@pytest.mark.parametrize(
    "commands",
    [
        {"keep_unsent": False},
        {"inputs": ("r",)},
        {"inputs": ("./",)},
        {"stdin": "r"},
        {"inputs": ("r",), "outputs": ("r",)},
        {"spooled": True},
    ],
)
def test_a_file_that_was_sent_is_overwritten(rig, commands):
    rig.setup("printf older >r")
    assert ran(rig, **commands).collect().backups == ()
    assert tree(rig.iwd) == {"r": "new"}


def test_a_listed_directory_replaces_no_file_that_was_not_sent(rig):
    rig.setup("mkdir d; printf old >d/r")
    assert ran(rig, "mkdir d; printf new >d/r", outputs=("d",)).collect().backups == ("d/r.~1~",)
    assert tree(rig.iwd) == {"d": "/", "d/r": "new", "d/r.~1~": "old"}


@pytest.mark.parametrize(
    ("script", "commands", "left"),
    [
        ("echo >r; chmod +x top", {}, ()),
        ("mkdir -p res/deep empty; echo >res/a; echo >res/deep/b; echo >r", {}, ("res/a", "res/deep/b")),
        ("echo >>in/changed", {}, ("in/changed",)),
        ("mkdir d; echo >d/a; echo >r; echo >>top", {"outputs": ("./d/",)}, ("r", "top")),
        ("mkdir d; echo >d/old; touch -d 2001-01-01 d/old", {}, ("d/old",)),
        ("mkdir d; printf x >\"$(printf 'd/\\377')\"", {}, ("d/\ufffd",)),
        ("mkdir d; cd d; touch $(seq 10 99)", {}, (*(f"d/{number}" for number in range(10, 30)), "...")),
        ("mkdir d; echo >d/a", {"keep_unsent": False}, ()),
    ],
)
def test_what_a_job_made_and_did_not_return_is_named(rig, script, commands, left):
    rig.setup("mkdir in; echo >in/changed; echo >in/same; echo >top")
    assert ran(rig, script, inputs=("in", "top"), **commands).collect().left_behind == left


def test_stdout_an_empty_file_and_a_device_need_no_backup(rig):
    rig.setup("printf old >out; touch empty; ln -s /dev/null null")
    job = ran(rig, "printf new | tee empty null fresh", stdout="out")
    assert job.collect().backups == job.collect().backups == ()
    assert tree(rig.iwd) == {"out": "new", "empty": "new", "null": "->", "fresh": "new"}


@pytest.mark.parametrize("setup", ["true", "echo old >r"])
def test_jobs_that_deliver_one_name_at_once_lose_nothing_and_repeat_nothing(rig, setup):
    rig.setup(setup)
    expected = list(tree(rig.iwd).values()) + [f"{n // 2}\n" for n in range(12)]
    jobs = [ran(rig, f"echo {n // 2} >r") for n in range(12)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        first = list(pool.map(lambda job: job.collect().backups, jobs))
        delivered = tree(rig.iwd)
        assert list(pool.map(lambda job: job.collect().backups, jobs)) == first
    assert tree(rig.iwd) == delivered
    assert sorted(delivered.values()) == sorted(expected)
    assert sorted(["r", *(name for backups in first for name in backups)]) == sorted(delivered)


def test_an_edit_between_two_deliveries_is_kept_too(rig):
    job = ran(rig)
    job.collect()
    rig.setup("cp -p r times; printf edit >r; touch -r times r; rm times")
    assert job.collect().backups == ("r.~1~",)
    assert tree(rig.iwd) == {"r": "new", "r.~1~": "edit"}


@pytest.mark.parametrize(
    ("name", "setup", "subcode"),
    [
        ("r", "chmod 555 .", errno.EACCES),
        ("r", "chmod 444 r", errno.EACCES),
        ("r" * 255, "", errno.ENAMETOOLONG),
    ],
)
def test_where_no_backup_can_be_made_the_file_stays_and_the_result_is_kept(rig, name, setup, subcode):
    rig.setup(f"printf old >{name}; {setup}")
    collected = ran(rig, f"printf new >{name}").collect()
    assert (collected.failure.code, collected.failure.subcode, collected.retry_delivery) == (
        12,
        subcode,
        True,
    )
    assert tree(rig.iwd) == {name: "old"}


def test_a_backup_whose_name_is_not_text_is_reported(rig):
    rig.setup(r"""printf old >"$(printf 'caf\351')" """)
    assert ran(rig, r"""printf new >"$(printf 'caf\351')" """).collect().backups == ("caf?.~1~",)
