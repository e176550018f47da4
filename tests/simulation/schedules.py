"""EventBridge Scheduler in virtual time. It always takes the whole minute that it may."""

from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.structs import replace

LATENESS = 59.0
MOST_SKEW = 300.0  # that AWS allows a signature


class FakeSchedules:
    def __init__(self, world):
        self._world = world
        self.dates = {}  # by instance
        # No call to AWS would work under a clock that is far out. The other fakes let them through, so an
        # instance that is launched then has its deadlines put right by this much.
        self.skews = {}

    def terminate_at(self, region, instance, date):
        world = self._world
        if instance not in self.dates:
            self.skews[instance] = world.skew if abs(world.skew) > MOST_SKEW else 0.0
        date -= self.skews[instance]
        if abs(world.skew - self.skews[instance]) > MOST_SKEW:
            raise fault(Cause.CREDENTIALS, "the signature has expired")
        self.dates[instance] = date
        world.later(max(0.0, date - world.now) + LATENESS, self._run, instance, date)

    def cancel(self, region, instance):
        self.dates.pop(instance, None)

    def _run(self, id, date):
        if self.dates.get(id) != date:
            return
        del self.dates[id]
        world = self._world
        if instance := world.ec2.alive.get(id):
            if (machine := instance.machine) and machine.was_told_a_deadline:
                assert not machine.running, f"its deadline has killed a job on {id}"
            world.ec2.end(instance)
            instance.info = replace(instance.info, ended=world.now + world.skew)
