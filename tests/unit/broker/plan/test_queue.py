from tests.unit.broker.plan.world import READY, UNCLAIMED, group


def test_a_groups_jobs_are_listed_in_order_whatever_their_readiness(jobs):
    first, second = jobs.add(1, UNCLAIMED) + jobs.add(1, READY)
    [urgent] = jobs.add(priority=5)
    jobs.add(owner="bob")
    assert jobs.jobs(group()) == [urgent, first, second]


def test_putting_a_job_again_moves_it(jobs):
    [job] = jobs.add()
    jobs.put(job, group(gb=2), (0, 0), UNCLAIMED)
    assert (len(jobs), jobs.jobs(group()), jobs.jobs(group(gb=2))) == (1, [], [job])


def test_a_discarded_job_leaves_nothing_behind_and_can_be_discarded_again(jobs):
    [job] = jobs.add()
    assert job in jobs
    jobs.discard(job)
    jobs.discard(job)
    assert job not in jobs
    assert list(jobs.lanes()) == []
