"""Which route the Job Router is going to give a job, where that is certain.

The router finds new jobs by trying every job in the queue at each poll. So the broker, which learns of a
new job at once, applies a plain route itself: one whose only edit is to set EC2Route. Then the router can
poll less often. Any other route, and any doubt, is left to the router.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ec2e import settings
from ec2e.condor import routes
from ec2e.condor.expressions import Ad, is_true, parse

# What the router demands of every job.
_ROUTABLE = (
    "JobStatus == 1 && (StageInStart is undefined || StageInFinish isnt undefined) && RoutedBy is undefined"
    ' && Managed isnt "ScheddDone" && Managed isnt "External" && EC2Route is undefined'
)
# With any of these set, the router does more than its routes say.
_SPECIAL_KNOB = re.compile(
    r"JOB_ROUTER\.JOB_ROUTER_.*|JOB_ROUTER_((PRE|POST)_ROUTE_TRANSFORM_NAMES|SOURCE_JOB_CONSTRAINT"
    r"|HOOK_KEYWORD|ENTRIES.*|SCHEDD[12]_(NAME|POOL|SPOOL|JOB_QUEUE_LOG))"
)
_PLAIN_LINE = re.compile(
    r"|#.*|REQUIREMENTS\s.*|UNIVERSE\s+(vanilla|5)|EditJobInPlace\s*=\s*true|Max(Idle)?Jobs\s*=\s*[1-9]\d*"
    r'|SET\s+EC2Route\s*=?\s*"(?P<route>[\w.-]+)"',
    re.I,
)
# The router may give these a value that another process would not.
_UNCERTAIN = re.compile(r"\b(target|other|parent)\s*\.|\b(user(Map|Home)|random)\s*\(|\$", re.I)
# A job may come to match these with no change to its ad, which only a poll of the router's finds.
_CLOCK = re.compile(r"\b(time\s*\(|CurrentTime\b)", re.I)


class _Candidate(NamedTuple):
    requirements: str
    stamp: str  # what it sets EC2Route to; empty unless it is plain


class PlainRoutes:
    def __init__(self, config: Mapping[str, str]) -> None:
        self._routes = list(_known_routes(config))
        plain = [route for route in self._routes if route.stamp]
        self.cover_all = bool(plain) and len(plain) == len(settings.route_names(config))
        wanted = " || ".join(f"({route.requirements})" for route in plain) or "false"
        self.leave_router_idle = (
            self.cover_all and len(plain) == len(routes.listed(config)) and not _CLOCK.search(wanted)
        )
        self.constraint = f"({_ROUTABLE} && ({wanted}))"  # is true of every job that `choose` gives a route
        self.attributes = {name.encode() for name in re.findall(r"[a-z_]\w*", self.constraint.lower())}

    def choose(self, job: Ad) -> str:
        """The job's EC2Route; empty if it gets none, or if that is for the router to say."""
        if not is_true(job.evaluate(parse(self.constraint))):
            return ""
        matching = (route for route in self._routes if is_true(job.evaluate(parse(route.requirements))))
        return next((route.stamp for route in matching), "")


def _known_routes(config: Mapping[str, str]) -> Iterator[_Candidate]:
    """In the router's order, up to the first whose choice of jobs cannot be foreseen."""
    names, ours = routes.listed(config), {name.upper() for name in settings.route_names(config)}
    takes_turns = config.get("JOB_ROUTER_ROUND_ROBIN_SELECTION", "").lower() not in ("", "false")
    if any(value and _SPECIAL_KNOB.fullmatch(knob) for knob, value in config.items()):
        return
    if config.get("JOB_ROUTER_MAX_JOBS") == "0" or (takes_turns and names.keys() - ours):
        return
    for key, name in names.items():
        text = config.get(f"JOB_ROUTER_ROUTE_{key}", "")
        requirements = routes.requirements(text)
        if len(routes.REQUIREMENTS.findall(text)) != 1 or _UNCERTAIN.search(requirements):
            return
        try:
            parse(requirements)
        except ValueError:
            return
        yield _Candidate(requirements, _stamp(text, name) if key in ours else "")


def _stamp(text: str, name: str) -> str:
    lines = [_PLAIN_LINE.fullmatch(line.strip()) for line in text.splitlines()]
    stamps = [line["route"] for line in lines if line and line["route"]]
    return stamps[0] if all(lines) and len(stamps) == 1 and not any(routes.missing(text, name)) else ""
