"""condor_submit warns about a job that wants EC2 and assumes a shared file system."""

import pytest

from tests.waiting import wait_for

CONFIG = """
EC2E_MAX_INSTANCES = 0
SUBMIT_REQUIREMENT_NAMES = $(SUBMIT_REQUIREMENT_NAMES) Site
SUBMIT_REQUIREMENT_Site = Forbidden isnt true
"""
WARNING = "there is no shared file system"


def submit(rig, commands, *options):
    text = f"executable = /bin/true\n{commands}\nqueue 3\n"
    return rig.run(["condor_submit", *options, "-"], rig.user, rig.directory(), input=text, check=False)


@pytest.mark.parametrize(
    "commands", ["", "should_transfer_files = IF_NEEDED", "should_transfer_files = NO", "max_materialize = 3"]
)
def test_a_cluster_that_assumes_a_shared_file_system_is_warned_once_and_queued(rig, commands):
    done = submit(rig, f"+WantAWS = True\n{commands}", "-terse")
    assert (done.returncode, done.stderr.count(WARNING)) == (0, 1), done.stderr
    cluster = done.stdout.partition(".")[0]
    wait_for(lambda: len(rig.pool.queue(cluster)) == 3, "its jobs to be in the queue")


@pytest.mark.parametrize(
    "commands",
    [
        "",
        "+WantAWS = False",
        "+WantAWS = True\nshould_transfer_files = yes",
        "+WantAWS = True\nuniverse = local\nhold = true",
        '+WantAWS = "yes"',
        "+WantAWS = error",
        "+WantAWS = TARGET.Unknown",
    ],
)
def test_other_jobs_are_queued_in_silence(rig, commands):
    done = submit(rig, commands)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("value", ["undefined", "error", "7", "{1}"])
def test_no_value_makes_the_warning_refuse_a_job(rig, value):
    assert submit(rig, f"+WantAWS = True\n+ShouldTransferFiles = {value}").returncode == 0


def test_a_sites_own_requirement_still_refuses(rig):
    done = submit(rig, "+WantAWS = True\n+Forbidden = True")
    assert done.returncode and "Submit requirement Site not met" in done.stderr


@pytest.mark.parametrize("direct", ["true", "false"])
def test_dagman_takes_the_warning_for_no_failure(rig, direct):
    dag = rig.submit_dag(
        {
            "the.dag": "CONFIG settings\nJOB a a.sub\n",
            "settings": f"DAGMAN_USE_DIRECT_SUBMIT = {direct}\n",
            "a.sub": "executable = /bin/true\n+WantAWS = True\nnoop_job = true\nqueue\n",
        }
    )
    assert dag.finished(120)["ExitCode"] == 0, dag.read("the.dag.dagman.out")
