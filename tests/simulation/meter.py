"""What AWS would bill, from what the simulated cloud has seen, and the rule that it is judged by.

It reads neither the broker's ledger nor its rates. It sees requests only in a world with `bill_calls`.
"""

import math
from collections import Counter
from typing import NamedTuple

from ec2e.aws.meter import Meter
from ec2e.protocol.charges import Traffic

DATA_OUT = 0.09 / 2**30  # dollars for a byte, to the submit host or the internet
STORAGE = 0.023 / 2**30 / 730 / 3600  # for a byte and a second
NAT = 0.045 / 2**30
INTER_REGION = 0.02 / 2**30
S3_WRITE, S3_READ, SQS_REQUEST = 0.005 / 1000, 0.0004 / 1000, 0.40 / 1e6
MINIMUM_SECONDS = 60
HUNG_SECONDS = 300
MARGIN = 0.1


class Spent(NamedTuple):
    dollars: float
    route: str  # "" for the broker's own calls
    instance: object  # None for a call or storage
    job: object  # None for the part of an instance that no job used


class SimulatedMeter:
    def __init__(self, world):
        self._world = world
        self.downloaded = Counter()  # bytes, by attempt
        self.brokers_count = Meter()  # the only part that the broker hears of
        self.causes = {}  # the attempt that made each message necessary, by the message's hash
        self._extras = Counter()  # dollars for calls and risen prices, by an instance's route and the attempt
        self._stored = {}  # by key: the size, and the time up to which it has been counted
        self._byte_seconds = Counter()  # by attempt

    def store(self, key, body, size):
        """A result or a checkpoint is written to S3."""
        world = self._world
        self.count_storage()
        world.store.objects[key], world.store.sizes[key] = body, size
        world.store.written[key] = world.now + world.skew
        if size:
            self._stored[key] = size, world.now

    def count_storage(self):
        """Call it each second."""
        world = self._world
        for key, (size, since) in list(self._stored.items()):
            self._byte_seconds[world.names.attempt_of(key)] += size * (world.now - since)
            self._stored[key] = size, world.now
            if key not in world.store.objects:
                del self._stored[key]

    def download(self, attempt, size):
        """The submit host reads this many bytes from S3 or SQS."""
        if size:
            self.downloaded[attempt] += size
            self.brokers_count.count(attempt, Traffic(bytes_received=size))

    def call(self, traffic, cause, charged):
        """The broker calls S3 or SQS because of one attempt, and charges it to one. Either may be ""."""
        self._extras["", cause] += _price_of_requests(traffic) + traffic.bytes_received * DATA_OUT
        self.brokers_count.count(charged, traffic)

    def call_from(self, instance, traffic, cause):
        world, moved = self._world, traffic.bytes_received + traffic.bytes_sent
        each_byte = INTER_REGION * (instance.info.region != world.settings.region)
        self._extras[instance.info.route, cause] += _price_of_requests(traffic) + moved * each_byte

    def surcharge(self, instance, dollars):
        """The instance has cost this much more than at its usual price."""
        machine, route = instance.machine, instance.info.route
        fractions = (
            {id: _fraction(self._world.files.job_of[id], machine) for id in machine.running}
            if machine
            else {}
        )
        total = max(1, sum(fractions.values()))
        for attempt, fraction in (fractions | {"": total - sum(fractions.values())}).items():
            self._extras[route, attempt] += dollars * fraction / total

    def hand_over(self):
        """Gives what the broker's own count of its calls would have seen since this was last called."""
        counts = {}
        self.brokers_count.hand_over(counts.update)
        return counts

    @property
    def dollars(self):
        return sum(spent.dollars for spent in self.items())

    def items(self):
        job_of = self._world.files.job_of
        for attempt, size in self.downloaded.items():
            yield Spent(size * DATA_OUT, job_of[attempt].route, None, job_of[attempt])
        for attempt, used in self._byte_seconds.items():
            yield Spent(used * STORAGE, job_of[attempt].route, None, job_of[attempt])
        for (route, attempt), dollars in self._extras.items():
            job = job_of.get(attempt)
            yield Spent(dollars, job.route if job else route, None, job)
        for instance in self._world.ec2.all.values():
            yield from self._of_instance(instance)

    def _of_instance(self, instance):
        """A job's part is its largest fraction of the instance, for as long as its process ran."""
        world, route, machine = self._world, instance.info.route, instance.booted
        seconds = max(MINIMUM_SECONDS, (instance.ended or world.now) - instance.info.launched)
        unused = seconds * instance.price / 3600
        for attempt in machine.run_seconds if machine else ():
            job = world.files.job_of[attempt]
            own = min(unused, _fraction(job, machine) * machine.ran_for(attempt) * instance.price / 3600)
            unused -= own
            each_sent = DATA_OUT + NAT * (1 + job.script.fetches) * world.ec2.nat.to_internet
            yield Spent(own + machine.sent_by(attempt) * each_sent, route, instance, job)
        yield Spent(unused, route, instance, None)


def _fraction(job, machine):
    return max(job.need.cpus / machine.capacity.cpus, job.need.memory_mb / machine.capacity.memory_mb)


def _price_of_requests(traffic):
    return traffic.s3_writes * S3_WRITE + traffic.s3_reads * S3_READ + traffic.sqs_requests * SQS_REQUEST


def _limits(settings, jobs):
    """Gives the name and the dollars of each limit, and says which spend counts against it."""
    scopes = {"the site": (settings.limits, {"", *settings.routes, *(job.route for job in jobs)})}
    scopes |= {f"route {name}": (route.limits, {name}) for name, route in settings.routes.items()}
    for scope, (limits, routes) in scopes.items():
        yield scope, limits.monthly_budget, lambda s, routes=routes: s.route in routes
        for owner in {job.owner for job in jobs}:
            yield (
                f"{owner} on {scope}",
                limits.owner_monthly_budget,
                lambda s, routes=routes, owner=owner: s.route in routes and s.job and s.job.owner == owner,
            )
    for name, project in settings.projects.items():
        # Where projects share a route, only the broker knows for whom an instance booted or stood idle.
        shared = {"", *(job.route for job in jobs if job.project != name)}
        for limit in (project.monthly_budget, project.lifetime_budget):
            yield (
                f"project {name}",
                limit,
                lambda s, name=name, shared=shared: s.job.project == name if s.job else s.route not in shared,
            )


def _caps(jobs):
    for job in jobs:
        yield f"job {job.id}", job.max_cost, lambda s, job=job: s.job is job
    for cluster, cap in {(job.id.partition(".")[0], job.max_cluster_cost) for job in jobs}:
        yield f"cluster {cluster}", cap, lambda s, c=cluster: s.job and s.job.id.startswith(f"{c}.")


def check_ceilings(*worlds):
    """No spend is 10% past a limit, or one minimum charge for each instance if that is more.

    It is five minutes of each, for a limit that pays for one which hung while no broker could end it. That
    time is no job's. The worlds are the brokers of one site, within one month.
    It holds for limits that were never lowered.
    """
    spent = {world: list(world.meter.items()) for world in worlds}
    jobs = [job for world in worlds for job in world.schedd.all.values()]
    _judge(_limits(worlds[0].settings, jobs), [each for items in spent.values() for each in items])
    for world in worlds:
        _judge(_caps(world.schedd.all.values()), spent[world])


def _judge(limits, spent):
    for name, limit, counts in limits:
        if limit is None:
            continue
        own = [each for each in spent if counts(each)]
        dollars = math.fsum(each.dollars for each in own)
        prices = {id(each.instance): each.instance.price for each in own if each.instance}
        has_hung = any(each.instance and each.instance.hung_unseen and not each.job for each in own)
        seconds = HUNG_SECONDS if has_hung else MINIMUM_SECONDS
        allowed = limit + max(MARGIN * limit, sum(prices.values()) * seconds / 3600)
        assert dollars <= allowed + 1e-9, f"{name} is past its limit: ${dollars:.5f} of ${limit:.5f}"
