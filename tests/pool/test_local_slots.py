"""A job that permits EC2 still takes a local slot that can start it sooner."""

from tests.pool.parity import LOCAL
from tests.waiting import wait_for

RIG = {"slots": 2, "faults": ["slow-boot=600"]}


def test_nothing_is_launched_for_jobs_that_free_local_slots_are_about_to_take(rig):
    wait_for(lambda: rig.run("condor_status -af Name", check=False).stdout, "the collector to list a slot")
    for job in rig.submit_many(script="true", count=2):
        assert "EC2InstanceId" not in job.finished()
    assert not rig.cloud.instances()


def test_a_job_whose_instance_still_boots_takes_a_local_slot_that_comes_free(rig):
    blockers = rig.submit_many(LOCAL, script="sleep 600", count=2)
    for blocker in blockers:
        blocker.running()
    job = rig.submit(script="echo here")
    wait_for(rig.cloud.instances, "a launch")
    job.waiting_for("boot")
    blockers[0].run("condor_rm")
    ad = job.finished()
    assert (ad["NumJobStarts"], ad.get("EC2InstanceId"), job.read("out")) == (1, None, "here\n")
