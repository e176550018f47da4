"""Small quotas, and instances that never start a job."""

import pytest

from ec2e.protocol.failures import Cause, Failure
from ec2e.protocol.fleet import Market
from ec2e.protocol.source import Status
from ec2e.protocol.work import Resources
from tests.simulation.cloud import MISFIRES
from tests.simulation.steps import run_to, settle, submit
from tests.simulation.world import World

SPOT, ON_DEMAND = Market


@pytest.mark.parametrize(("spot", "on_demand"), [(0, 5), (2, 6), (6, 0)])
def test_small_quotas_are_used_to_the_full_and_a_long_wait_behind_them_holds_no_job(spot, on_demand):
    world, used = World(MAX_WAIT=40), set()
    world.ec2.quotas = {SPOT: spot, ON_DEMAND: on_demand}
    world.checks.append(lambda _: used.add(tuple(world.ec2.cpus_in("us-east-1", m) for m in Market)))
    jobs = [submit(world, 15) for _ in range(50)]
    world.run_until(lambda: "account's quota" in (jobs[-1].ad.get("EC2WaitReason") or ""), limit=60)
    settle(world)

    assert all(job.completions for job in jobs)
    assert (spot, on_demand // 2 * 2) in used


def test_a_job_that_no_quota_can_fit_is_held_with_the_cause():
    world = World(MAX_WAIT=400)
    world.ec2.quotas = {SPOT: 0, ON_DEMAND: 5}
    job = submit(world, need=Resources(8, 500, 100))
    run_to(world, job, Status.HELD)
    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"]) == (41, 3)
    assert len(world.ec2.asked) < 30


def test_a_quota_that_rises_is_used():
    world = World()
    world.ec2.quotas = {SPOT: 0, ON_DEMAND: 2}
    jobs = [submit(world, 600) for _ in range(8)]
    world.run_for(60)
    world.ec2.quotas[ON_DEMAND] = 8
    world.run_until(lambda: all(job.status is Status.RUNNING for job in jobs), limit=120)


@pytest.mark.parametrize(("market", "status"), [("spot-first", Status.COMPLETED), ("spot", Status.HELD)])
def test_when_spot_alone_is_refused_only_a_route_with_no_other_market_holds(market, status):
    world = World(MARKET=market)
    world.ec2.spot_refusal = Failure(Cause.SETTING, "no service role")
    run_to(world, submit(world), status)
    assert len(world.ec2.asked) <= 2


@pytest.mark.parametrize("how", MISFIRES)
def test_spot_instances_that_start_no_job_lead_to_other_pools_and_then_to_on_demand(how):
    world = World()
    world.ec2.misfire = lambda pool: how if pool.market is SPOT else None
    assert run_to(world, submit(world), Status.COMPLETED).info.pool.market is ON_DEMAND
    pools = [instance.info.pool for instance in world.ec2.all.values()]
    assert len(pools) == len(set(pools)) <= 4


def test_with_nowhere_to_fall_back_jobs_wait_and_are_then_held_with_the_cause_whatever_the_restarts():
    world = World(MARKET="spot", MAX_WAIT=1000)
    world.ec2.misfire = lambda pool: "rebalance"
    job = submit(world)
    for delay in range(100, 1000, 100):
        world.later(delay, world.kill_broker, 1)
    world.run_until(lambda: "advises a rebalance" in (job.ad.get("EC2WaitReason") or ""), limit=60)
    run_to(world, job, Status.HELD)

    assert (job.ad["HoldReasonCode"], job.ad["HoldReasonSubCode"]) == (41, 5)
    assert "advises a rebalance" in job.ad["HoldReason"]
    assert len(world.ec2.all) <= 5


def test_an_instance_whose_job_was_removed_counts_against_no_pool():
    world = World()
    job = submit(world)
    world.run_until(lambda: world.ec2.alive)
    world.schedd.remove(job)
    settle(world)
    assert not world.records.misfires


def test_after_a_failed_boot_another_zone_is_tried():
    world = World()
    world.ec2.dead_boots = 1
    run_to(world, submit(world), Status.COMPLETED)
    assert {instance.info.pool.zone for instance in world.ec2.all.values()} == {"a", "b"}


def test_a_small_quota_is_met_with_smaller_instances():
    world = World(MAX_INSTANCES=1)
    world.ec2.quotas = dict.fromkeys(world.ec2.quotas, 2)
    jobs = [submit(world, 5) for _ in range(8)]
    settle(world)
    assert all(job.completions for job in jobs)
