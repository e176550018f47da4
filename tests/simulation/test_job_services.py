"""Who is given credentials and signatures, and what an instance may ask."""

import pytest

from ec2e.agent.actions import TakeParcel
from ec2e.broker import timings
from ec2e.channel.sealing import KeyPair
from ec2e.channel.services import read_answer
from ec2e.protocol.chirp import ChirpQuestion, SetJobAttributes
from ec2e.protocol.connections import Listening
from ec2e.protocol.credentials import CredentialsQuestion
from ec2e.protocol.failures import Cause, Fault
from ec2e.protocol.image import ImageFeatures
from ec2e.protocol.s3_urls import S3Call, SignQuestion
from ec2e.protocol.source import Status
from ec2e.protocol.structs import replace
from ec2e.protocol.work import Resources
from tests.simulation.scenario import check_promises
from tests.simulation.steps import alter_reports, run_to, settle, submit
from tests.simulation.world import World, configured


@pytest.fixture
def world():
    world = World()
    world.checks.append(check_promises)
    return world


def call_of(instance, job, question):
    return instance.machine.call_of(job.ran[-1], question)


def ask(world, instance, call):
    """Sends it until it has a reply, as an agent does."""
    for _ in range(50):
        instance.machine.send(call)
        world.run_for(5)
        if reply := instance.machine.replies.get(call.id):
            return read_answer(call.service, reply.body)
    raise AssertionError("no reply")


def test_credentials_open_only_with_the_key_in_the_hello_of_the_jobs_own_instance(world):
    job, other = (submit(world, 600, need=Resources(8, 100, 1)) for _ in range(2))
    own, neighbour = (run_to(world, each, Status.RUNNING) for each in (job, other))
    assert own is not neighbour
    neighbour.machine.send(call_of(neighbour, job, CredentialsQuestion()))
    alter_reports(
        world, lambda sent: replace(sent, key=neighbour.machine.key.public) if hasattr(sent, "key") else sent
    )
    world.run_for(120)
    assert (world.services.asked, neighbour.machine.replies) == ([], {})
    world.kill_broker(down_for=1)
    assert ask(world, own, call_of(own, job, CredentialsQuestion())).files == {"proxy": job.owner.encode()}
    sealed = [action.sealed for _, action in own.machine.performed if isinstance(action, TakeParcel)][-1]
    assert job.owner.encode() not in sealed
    for key in (neighbour.machine.key, KeyPair()):
        with pytest.raises(Fault):
            key.open(sealed)


def test_a_job_that_has_been_removed_is_given_nothing_more(world):
    job = submit(world, 600)
    instance = run_to(world, job, Status.RUNNING)
    world.schedd.remove(job)
    world.run_until(lambda: not world.records.claims)
    instance.machine.send(call_of(instance, job, CredentialsQuestion()))
    settle(world)
    assert world.services.asked == []


def test_a_signature_goes_by_the_grants_as_they_stand_and_waits_out_a_stall(world):
    job, question = submit(world, 600), SignQuestion((S3Call("get", "s3://data/x"),))
    instance = run_to(world, job, Status.RUNNING)
    world.services.failure = Cause.STALLED
    instance.machine.send(call := call_of(instance, job, question))
    world.run_for(5)
    assert instance.machine.replies == {}
    world.services.failure = None
    ask(world, instance, call)
    world.reconfigure(configured(S3_GRANTS="* read s3://data"))
    ask(world, instance, call_of(instance, job, question))
    assert [len(asker.grants) for _, asker in world.services.asked] == [0, 1]


@pytest.mark.parametrize(("outage", "aborted"), [(300, ["aws", "elsewhere"]), (None, [])])
def test_an_attempts_uploads_are_aborted_once_it_has_ended_through_a_restart_and_a_fault(
    world, monkeypatch, caplog, outage, aborted
):
    monkeypatch.setattr(timings, "ABORT_RESTS", (60, 600))
    job = submit(world, 600)
    instance = run_to(world, job, Status.RUNNING)
    urls = {"aws": "s3://data/x", "elsewhere": "s3://example.org:9000/data/x"}
    parts = tuple(S3Call("part", url, upload=id, part=n) for id, url in urls.items() for n in (1, 2))
    ask(world, instance, call_of(instance, job, SignQuestion(parts)))
    world.kill_broker(down_for=1)
    world.run_for(60)
    assert (world.services.aborted, len(world.records.open_uploads)) == ([], 2)
    world.services.failure = Cause.URL_OUTAGE
    world.schedd.remove(job)
    if outage:
        world.run_for(outage)
        world.services.failure = None
    world.run_for(900)
    assert (sorted(world.services.aborted), len(world.records.open_uploads)) == (aborted, 0)
    assert ("may be left in the bucket" in caplog.text) == (not aborted)


def test_an_instance_can_set_only_delayed_names_by_the_delayed_command(world):
    job = submit(world, 600)
    instance = run_to(world, job, Status.RUNNING)
    ask(
        world,
        instance,
        call_of(instance, job, ChirpQuestion(1, SetJobAttributes({"chirpA": "1", "Cmd": "1"}, delayed=True))),
    )
    assert ("chirpA" in job.ad, "Cmd" in job.ad) == (True, False)


def test_jobs_that_need_a_plugin_which_the_image_lacks_cause_one_launch(world):
    for _ in range(5):
        submit(world, features=ImageFeatures.of(False, ["osdf"]), need=Resources(8, 100, 1))
    world.run_for(1200)
    assert len(world.ec2.all) == 1


def test_only_a_job_that_asks_may_connect_and_only_until_it_ends_whatever_the_broker_forgets(world):
    job, plain = submit(world, 600, connect_home=True), submit(world, 600)
    instance, others = (run_to(world, each, Status.RUNNING) for each in (job, plain))
    (caller,) = world.connections.admitted.values()
    assert (caller.attempt, caller.owner) == (job.ran[-1], job.owner)
    world.kill_broker(down_for=1)
    others.machine.send(call_of(others, plain, Listening(1, (4000,))))
    for sequence, port in ((2, 5002), (1, 5001)):  # The first has been overtaken.
        ask(world, instance, call_of(instance, job, Listening(sequence, (port,))))
    assert world.connections.admitted == {caller.attempt: caller}
    assert world.connections.mirrored == {caller.attempt: (5002,)}
    settle(world)
    assert (world.connections.admitted, world.connections.dropped) == ({}, [])


def test_a_running_jobs_connections_follow_the_settings(world):
    job, home = submit(world, 600, connect_home=True), world.connections
    instance = run_to(world, job, Status.RUNNING)
    ask(world, instance, call_of(instance, job, Listening(1, (5000,))))
    world.reconfigure(configured(ALLOW_CONNECT_HOME="false"))
    world.run_for(5)
    assert (home.admitted, home.mirrored, home.dropped) == ({}, {}, job.ran)
    world.reconfigure(configured(SITE_SERVICES=f"{job.owner} db:5432; bob licences:27000"))
    world.run_for(5)
    assert [service.host for service in home.admitted[job.ran[-1]].services] == ["db"]
    assert home.mirrored == {job.ran[-1]: (5000,)}
