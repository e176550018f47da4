"""What EC2's refusals have shown of the account's quotas. Routes of one region share them.

Service Quotas cannot say how much the account's other users leave, so only `ec2e check` reads it.
"""

from collections import Counter
from dataclasses import dataclass

from ec2e.broker import timings
from ec2e.broker.context import Context
from ec2e.broker.records import Launching
from ec2e.protocol.fleet import Launched
from ec2e.protocol.quotas import Quota, quota_of


@dataclass(frozen=True)
class _Ceiling:
    vcpus: int  # this broker's instances cannot have more
    since: float  # when this run of refusals began
    until: float  # then more is tried, since the quota may have risen or its other users gone


class Quotas:
    """Each refusal lowers a ceiling, so launches get smaller until they fit.

    That also finds what the account's other users leave, which Service Quotas would not say.
    """

    def __init__(self, context: Context) -> None:
        self._c = context
        self._ceilings: dict[Quota, _Ceiling] = {}

    def forget(self) -> None:
        self._ceilings.clear()

    def headroom(self, region: str) -> dict[Quota, int]:
        """The vCPUs that may be launched now, under each quota that is known to be near."""
        near = {q: c.vcpus for q, c in self._ceilings.items() if q.region == region and self._c.now < c.until}
        used = self._used() if near else Counter()
        return {quota: max(0, vcpus - used[quota]) for quota, vcpus in near.items()}

    def rest_ends(self, region: str) -> float:
        return max(
            (ceiling.until for q, ceiling in self._ceilings.items() if q.region == region), default=0.0
        )

    def refused(self, launching: Launching, answer: Launched) -> bool:
        """Notes that no more fits in the launch's pools. Says whether this broker uses those quotas."""
        now, region = self._c.now, launching.route.region
        cpus = {kind.name: kind.cpus for kind in launching.catalog.types}
        used = self._used(without=launching.token)
        for instance in answer.instances:
            if instance.id not in self._c.records.instances:
                used[quota_of(region, instance.pool.market, instance.pool.type)] += cpus[instance.pool.type]
        smallest: dict[Quota, int] = {}
        for pool in set(launching.launch.pools) - set(answer.exhausted):
            quota = quota_of(region, pool.market, pool.type)
            smallest[quota] = min(cpus[pool.type], smallest.get(quota, cpus[pool.type]))
        for quota, size in smallest.items():
            old, vcpus = self._ceilings.get(quota), used[quota] + size - 1
            since = old.since if old and now < old.until + timings.UNTRIED else now
            rest = min(max((now - since) / 2, timings.MIN_QUOTA_REST), timings.MAX_BACK_OFF)
            lowest = min(vcpus, old.vcpus) if old and now < old.until else vcpus
            self._ceilings[quota] = _Ceiling(lowest, since, now + rest)
        return any(used[quota] for quota in smallest)

    def _used(self, without: str = "") -> Counter[Quota]:
        """Launches that have no answer yet count, since a ceiling that is too low would waste the quota."""
        records = self._c.records
        used: Counter[Quota] = Counter()
        for instance in records.instances.values():
            used[quota_of(instance.region, instance.pool.market, instance.pool.type)] += instance.room.cpus
        for token, launching in records.launches.items():
            launch, first = launching.launch, launching.launch.pools[0]
            if token != without:
                used[quota_of(launching.route.region, first.market, first.type)] += (
                    launch.room.cpus * launch.count
                )
        return used
