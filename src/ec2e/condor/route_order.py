"""Makes the Job Router give each job the first of EC2E's routes that it matches.

The router passes over a route that has reached MaxJobs or MaxIdleJobs in one poll, or that it has throttled,
and with JOB_ROUTER_ROUND_ROBIN_SELECTION it takes matching routes in turn. Correcting that afterwards would
leave the wrong route's edits on the job. So the router runs this module whenever it reads its configuration
(see 50-ec2e-defaults.conf), and the knobs that it prints replace EC2E's routes for the router alone.
"""

import re
from collections.abc import Collection, Mapping

from ec2e import settings
from ec2e.condor import config as condor_config
from ec2e.condor import routes
from ec2e.condor.plain_routes import PlainRoutes

_ROUTE = "JOB_ROUTER_ROUTE_"
# Each poll tries every job in the queue: with 100,000, HTCondor's usual period takes 2% of a core.
_USUAL_PERIOD, _IDLE_PERIOD = 10, 30
_FOR_THE_ROUTER = "JOB_ROUTER."
# An edit fails when its job was just removed. A few of those would make the router throttle the route for
# ten minutes, and with it every user's jobs. A line of the admin's own comes later, and so wins.
_NEVER_THROTTLED = "FailureRateThreshold = 1000000"
_NEVER_FULL = "MaxJobs = 1000000000\nMaxIdleJobs = 1000000000"
_LIMIT = re.compile(r"^[ \t]*Max(?:Idle)?Jobs[ \t]*=.*$", re.I | re.M)


def ordered_routes(
    config: Mapping[str, str], unexpanded: Mapping[str, str], dropped: Collection[str]
) -> dict[str, str]:
    """The text for the router of each EC2E route that is in use, by its name.

    Macros stay unexpanded, since the router expands them for each job. `dropped` has, in upper case, the
    routes that the router rejects.
    """
    ours = {name.upper() for name in settings.route_names(config)}
    names = [
        name
        for key, name in routes.listed(config).items()
        if key not in dropped
        and config.get(_ROUTE + key)
        and not routes.TURNED_OFF.search(config[_ROUTE + key])
    ]
    texts: dict[str, str] = {}
    earlier: list[str] = []
    for position, name in enumerate(names):
        if name.upper() not in ours:
            continue
        text = unexpanded[_ROUTE + name.upper()]
        own = routes.requirements(text)
        if earlier:
            exclusions = (f"ifThenElse({other}, true, false) isnt true" for other in earlier)
            text = f"REQUIREMENTS ({own}) && {' && '.join(exclusions)}\n{routes.REQUIREMENTS.sub('', text)}"
        # A route that is not EC2E's is left as it is, so only a route that is never full keeps jobs from it.
        if any(later.upper() not in ours for later in names[position:]):
            text = f"{_NEVER_FULL}\n{_LIMIT.sub('', text)}"
        texts[name] = f"{_NEVER_THROTTLED}\n{text}"
        earlier.append(own)
    return texts


def warnings(config: Mapping[str, str]) -> list[str]:
    """Says so if the order of the routes matters, and the router would not get them from this module."""
    if len(routes.listed(config)) < 2 or not settings.route_names(config):
        return []
    expected = ordered_routes(config, config, routes.dropped())
    routers = condor_config.read_unexpanded(subsystem="JOB_ROUTER")
    if all(f"{_FOR_THE_ROUTER}{_ROUTE}{name.upper()}" in routers for name in expected):
        return []
    return [
        "The jobs of a large cluster may take a later route than the first that they match. See that "
        f"50-ec2e-defaults.conf is read, and that this works: {config.get('EC2E_PYTHON', 'python3')} "
        "-m ec2e.condor.route_order"
    ]


def main() -> None:
    config = condor_config.read()
    plain = PlainRoutes(config)
    if plain.cover_all:  # The broker applies them, so the router need not hurry.
        print(f"JOB_ROUTER_POLLING_PERIOD = {_IDLE_PERIOD if plain.leave_router_idle else _USUAL_PERIOD}")
    texts = ordered_routes(config, condor_config.read_unexpanded(), routes.dropped())
    print("\n".join(f"{_FOR_THE_ROUTER}{_ROUTE}{name} @=ec2e\n{text}\n@ec2e" for name, text in texts.items()))


if __name__ == "__main__":
    main()
