"""A baked image outlives releases, so each side must work with the first release's other side."""

import errno

import pytest

from tests.first_release import site as sites
from tests.first_release.source import first_release
from tests.waiting import wait_for

OLD_IMAGE, OLD_BROKER = "image", "broker"


@pytest.fixture(scope="module", params=[OLD_IMAGE, OLD_BROKER], ids=lambda side: f"old {side}")
def site(request):
    with first_release() as old, sites.Site(**{request.param: old}) as site:
        instance = site.submit(script="true").finished(120)["EC2InstanceId"]
        old_sides = (site.agent_is_old(instance), site.broker_is_old())
        assert old_sides == (request.param == OLD_IMAGE, request.param == OLD_BROKER)
        yield site


def test_a_job_gets_its_input_and_returns_its_output_and_status(site):
    job = site.submit(
        'transfer_input_files = large, data\narguments = "\'a b\'"\nenvironment = "WORD=é"',
        script='mkdir made; cp data/small result; wc -c < large; echo "$1 $WORD" >&2; exit 3',
        files={"large": sites.LARGE_INPUT, "data/small": "small\n"},
    )
    ad = job.finished()
    assert (ad["ExitCode"], ad["EC2RunAttempts"]) == (3, 1)
    assert [job.read(name) for name in ("out", "err", "result")] == [
        f"{len(sites.LARGE_INPUT)}\n",
        "a b é\n",
        "small\n",
    ]


def test_a_cluster_of_short_jobs_runs_each_once(site):
    for job in site.submit_many("arguments = $(Process)", script="echo $1", count=16):
        assert (job.finished()["EC2RunAttempts"], job.read(f"out.{job.proc}")) == (1, f"{job.proc}\n")


def test_a_running_job_can_be_read_and_is_stopped_when_it_is_removed(site):
    job = site.submit(script="echo hello; exec sleep 600")
    instance = job.running()["EC2InstanceId"]
    wait_for(lambda: site.run(["ec2e", "tail", job.id], job.user).stdout == "hello\n", "its output")
    job.run("condor_rm")
    job.gone()
    wait_for(lambda: not site.cloud.pids(instance, "sleep"), "its process to end")
    assert instance in [live.id for live in site.live_instances()]


def test_a_held_job_resumes_from_its_checkpoint(site):
    job = site.submit(sites.CHECKPOINTING, script=sites.CHECKPOINTING_SCRIPT)
    sites.hold_at_checkpoint(job)
    sites.resume(job)
    job.finished()
    assert job.read("out") == "whole\n"


def test_a_failure_on_the_instance_holds_the_job_with_its_cause(site):
    ad = site.submit("transfer_output_files = absent", script="true").held()
    assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == (12, errno.ENOENT)
    assert "absent" in ad["HoldReason"]


def test_a_job_that_an_old_image_cannot_honour_is_held_without_a_launch_for_each():
    container = "universe = container\ncontainer_image = image.sif\nshould_transfer_files = YES\n"
    container += '+MountUnderScratch = "/data"'

    def assert_held(job):
        ad = job.held(120)
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"], ad["NumJobStarts"]) == (39, 3, 0), ad[
            "HoldReason"
        ]
        assert image in ad["HoldReason"] and "mount-under-scratch" in ad["HoldReason"]

    with first_release() as old, sites.Site(image=old) as site:
        first = site.submit(container, script="true", files={"image.sif": "never opened"})
        (instance,) = wait_for(site.live_instances, "a launch")
        described = site.client("ec2").describe_instances(InstanceIds=[instance.id])
        image = described["Reservations"][0]["Instances"][0]["ImageId"]
        assert_held(first)
        assert site.submit(script="true").finished()["EC2InstanceId"] == instance.id

        site.cloud.shut_down(instance.id)
        site.wait_until_clean()
        for job in site.submit_many(container, script="true", files={"image.sif": "never opened"}, count=3):
            assert_held(job)
        assert len(site.cloud.instances()) == 1


def test_an_old_image_is_named_to_whoever_needs_more_of_it(site):
    job = site.submit(script="exec sleep 600")
    instance = job.running()["EC2InstanceId"]
    is_old = site.agent_is_old(instance)
    for command in (["exec", job.id, "true"], ["tail", job.id, "job.sh"]):
        refused = site.run(["ec2e", *command], job.user, check=False)
        assert (
            refused.returncode and ("is too old" if is_old else "cannot read the request") in refused.stderr
        )
    job.run("condor_rm")
    keys = "aws_access_key_id_file = job.sh\naws_secret_access_key_file = job.sh\n"
    wants = {"chirp": "want_io_proxy = true", "s3-urls": f"{keys}output_destination = s3://data/x"}
    for ability, commands in wants.items():
        ad = site.submit(commands, script="true").held()
        assert (
            (ad["HoldReasonCode"], ability in ad["HoldReason"]) == (39, True)
            if is_old
            else ad["HoldReasonCode"] == 37
        )
