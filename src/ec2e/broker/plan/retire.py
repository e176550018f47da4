"""Which hosts must go, so that the limits allow an instance for a job that none of them can fit."""

from collections.abc import Container, Sequence

from ec2e.broker.plan.limits import Scope
from ec2e.broker.plan.model import Host, HostState


def make_way(
    hosts: Sequence[Host], scopes: Sequence[Scope], price: float, promised: Container[str]
) -> list[Host] | None:
    """The hosts to drain, beyond those already closed; None if draining would not help.

    `promised` hosts have just been given earlier jobs, and stay.
    """
    closed = [host for host in hosts if host.state is HostState.CLOSED]
    candidates = [host for host in hosts if host.state is HostState.UP and host.id not in promised]
    if not all(scope.allows(price, closed + candidates) for scope in scopes):
        return None
    # The emptiest will be gone soonest, and of those the dearest frees the most.
    candidates.sort(key=lambda h: (not h.idle, h.room.cpus - h.free.cpus, -(h.price or 0.0), h.id))
    chosen: list[Host] = []
    for scope in scopes:
        spare = (host for host in candidates if scope.covers(host) and host not in chosen)
        while not scope.allows(price, closed + chosen):
            chosen.append(next(spare))
    return chosen
