"""The table of knobs, and how their text is read."""

import contextlib
import difflib
import hashlib
import math
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from ec2e.protocol.fleet import Market


def _unquote(text: str) -> str:
    text = text.strip()
    quoted = len(text) > 1 and text[0] in "\"'" and text[-1] == text[0] and text[0] not in text[1:-1]
    return text[1:-1].strip() if quoted else text


def _words(text: str) -> tuple[str, ...]:
    return tuple(word for word in re.split(r"[\s,\"']+", text.lower()) if word)


def _matching(pattern: str, expected: str, fold: bool = True) -> Callable[[str], str]:
    def parse(text: str) -> str:
        value = _unquote(text).lower() if fold else _unquote(text)
        if not re.fullmatch(pattern, value):
            raise ValueError(f"expected {expected}")
        return value

    return parse


def _list_of(pattern: str, expected: str) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(dict.fromkeys(map(_matching(pattern, expected), _words(text))))


def _at_least(least: int, unit: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        # Admins write times as products, like 12 * 3600, since HTCondor evaluates its own knobs.
        factors = [factor.strip() for factor in _unquote(text).strip("()").split("*")]
        if not all(re.fullmatch(r"[0-9]+", f) for f in factors) or math.prod(map(int, factors)) < least:
            raise ValueError(f"expected a whole number of {unit}, at least {least}")
        return math.prod(map(int, factors))

    return parse


def _dollars(text: str) -> float:
    digits = _matching(r"\$?([0-9]+\.?[0-9]*|\.[0-9]+)", "dollars, like 2.50, with no comma")(text)
    return float(digits.removeprefix("$"))


def _money_limit(text: str) -> float | None:
    return None if _unquote(text).lower() in ("none", "unlimited") else _dollars(text)


def _boolean(text: str) -> bool:
    return _matching("true|yes|1|false|no|0", "true or false")(text) in ("true", "yes", "1")


def _markets(text: str) -> tuple[Market, ...]:
    name = _matching("spot|on[-_ ]?demand|spot[-_ ]?first", "spot, on-demand or spot-first")(text)
    if name.startswith("on"):
        return (Market.ON_DEMAND,)
    return (Market.SPOT,) if name == "spot" else (Market.SPOT, Market.ON_DEMAND)


def _image(text: str) -> str:
    value = _unquote(text).removeprefix("resolve:ssm:")
    if value.startswith("/"):
        return _matching(r"[\w./:-]+", "an SSM parameter's name", fold=False)(value)
    return _matching(r"ami-\w+", "an AMI id, or an SSM alias that starts with /")(value)


def _prices(text: str) -> dict[str, float]:
    pairs = [word.partition("=") for word in _words(re.sub(r"\s*=\s*", "=", text))]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("expected TYPE=DOLLARS pairs, like m7i.large=0.10")
    return {name: _dollars(price) for name, _, price in pairs}


def _command(text: str) -> tuple[str, ...]:
    return tuple(shlex.split(text))


class Knob(NamedTuple):
    parse: Callable[[str], Any]
    default: str


_REGION = Knob(_matching(r"[a-z]{2,4}(-[a-z]+)+-\d+", "a region, like us-east-1"), "")
_seconds = _at_least(1, "seconds")

BROKER_KNOBS = {
    "BROKER_ID": Knob(_matching(r"([a-z0-9][a-z0-9-]{0,39})?", "up to 40 letters, digits and hyphens"), ""),
    "REGION": _REGION,
    "BUCKET": Knob(_matching(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "a bucket's name, with no s3://"), ""),
    "SOCKET": Knob(_unquote, ""),
    "DATABASE": Knob(_unquote, ""),
    "BROKER_LOG": Knob(_unquote, ""),
    "ADMINS": Knob(lambda text: tuple(re.findall(r"[^\s,\"']+", text)), "condor"),
    "WATCHDOG_TIMEOUT": Knob(_seconds, "300"),
}
# EC2E_<KNOB> bounds all routes together, and EC2E_ROUTE_<route>_<KNOB> one route as well.
LIMIT_KNOBS = {
    "MAX_JOBS": Knob(_at_least(0, "jobs"), "200"),
    "MAX_INSTANCES": Knob(_at_least(0, "instances"), "10"),
    "MAX_HOURLY_COST": Knob(_money_limit, "5"),
    "MONTHLY_BUDGET": Knob(_money_limit, "200"),
    "OWNER_MONTHLY_BUDGET": Knob(_money_limit, "none"),
}
# EC2E_ROUTE_<route>_<KNOB> replaces EC2E_<KNOB> for one route.
ROUTE_KNOBS = {
    "REGION": _REGION,
    "IMAGE": Knob(_image, "/aws/service/debian/release/13/latest/amd64"),
    "MACHINE_ATTRS": Knob(str.strip, ""),
    "INSTANCE_TYPES": Knob(
        _list_of(r"[a-z0-9*?.-]+", "types or patterns, like c7i.* m7i.large"),
        "c6a.* c6i.* c7i.* m6a.* m6i.* m7i.* r6a.* r6i.* r7i.*",
    ),
    "MARKET": Knob(_markets, "spot-first"),
    "PRICES": Knob(_prices, ""),
    "SUBNETS": Knob(_list_of(r"subnet-\w+", "subnet ids"), ""),
    "SECURITY_GROUPS": Knob(_list_of(r"sg-\w+", "security group ids"), ""),
    "INSTANCE_PROFILE": Knob(
        _matching(r"[\w+=,.@:/-]+", "an instance profile's name or ARN", fold=False), ""
    ),
    "ALLOW": Knob(str.strip, "true"),
    "OVERFLOW": Knob(_boolean, "false"),
    "IDLE_TIMEOUT": Knob(_at_least(0, "seconds"), "120"),
    "MAX_LIFETIME": Knob(_seconds, "86400"),
    "BOOT_TIMEOUT": Knob(_seconds, "900"),
    "HEARTBEAT_TIMEOUT": Knob(_seconds, "300"),
    "MAX_RUNTIME": Knob(_seconds, "604800"),
    "MAX_ATTEMPTS": Knob(_at_least(1, "attempts"), "3"),
    "MAX_WAIT": Knob(_seconds, "21600"),
}
# Read on the instance, from the image's own HTCondor configuration.
AGENT_KNOBS = {
    "POWEROFF_COMMAND": Knob(_command, "systemctl poweroff"),
    "METADATA_URL": Knob(_unquote, "http://169.254.169.254"),
    "JOB_ACCOUNT_PREFIX": Knob(_unquote, "ec2e-job"),
    "AGENT_DIR": Knob(_unquote, "/var/lib/ec2e"),
    "SCRATCH_MB": Knob(_at_least(0, "megabytes"), "0"),
    "CACHE_MB": Knob(_at_least(0, "megabytes"), "4096"),
    "CHECK_METADATA_FIREWALL": Knob(_boolean, "true"),
    "GPU_DISCOVERY": Knob(_command, ""),
    "APPTAINER": Knob(_command, "apptainer"),
}
# Macros that the shipped configuration defines for its own use.
SHIPPED_MACROS = ("BROKER", "BROKER_ARGS", "BROKER_ENVIRONMENT", "PYTHON", "HOOKS")


class Problem(Struct, frozen=True):
    knob: str
    message: str  # names the knob, its value and the fix


class Limits(Struct, frozen=True):
    """None is no limit."""

    max_jobs: int | None = None
    max_instances: int | None = None
    max_hourly_cost: float | None = None
    monthly_budget: float | None = None
    owner_monthly_budget: float | None = None


class Route(Struct, frozen=True):
    name: str
    region: str
    image: str
    machine_attrs: str
    instance_types: tuple[str, ...]
    market: tuple[Market, ...]  # in order of preference
    prices: dict[str, float]
    subnets: tuple[str, ...]  # empty: the default VPC's
    security_groups: tuple[str, ...]
    instance_profile: str
    allow: str
    overflow: bool
    idle_timeout: int
    max_lifetime: int
    boot_timeout: int
    heartbeat_timeout: int
    max_runtime: int
    max_attempts: int
    max_wait: int
    limits: Limits
    own: frozenset[str]  # the knobs that are set for this route alone
    problem: Problem | None  # a value that it cannot run with

    def knob(self, name: str) -> str:
        """The full name of the knob that decides `name` here."""
        return f"EC2E_ROUTE_{self.name}_{name}" if name in self.own else f"EC2E_{name}"


class Settings(Struct, frozen=True):
    broker_id: str
    region: str
    bucket: str
    socket: str
    database: str
    broker_log: str
    admins: tuple[str, ...]  # besides root and the broker's own user
    watchdog_timeout: int
    limits: Limits
    routes: dict[str, Route]
    problems: tuple[Problem, ...]


class AgentSettings(Struct, frozen=True):
    poweroff_command: tuple[str, ...]
    metadata_url: str
    job_account_prefix: str  # slot N runs jobs as <prefix>N, when the agent is root
    agent_dir: str
    scratch_mb: int  # 0: measure it
    cache_mb: int
    check_metadata_firewall: bool
    gpu_discovery: tuple[str, ...]  # empty: HTCondor's condor_gpu_discovery
    apptainer: tuple[str, ...]
    problems: tuple[Problem, ...]


def _read(
    config: Mapping[str, str], knobs: Mapping[str, Knob], prefix: str = "EC2E_"
) -> tuple[dict[str, Any], dict[str, Problem]]:
    """Each knob's value by field name, with the default in place of a bad one, and the problems likewise."""
    values, problems = {}, {}
    for short, knob in knobs.items():
        name, field = prefix + short, short.lower()
        text = config.get(name.upper(), "").strip()
        try:
            values[field] = knob.parse(text or knob.default)
        except ValueError as error:
            values[field] = ""  # for a knob that must be set
            with contextlib.suppress(ValueError):
                values[field] = knob.parse(knob.default)
            hint = " (a comment needs a line of its own)" if "#" in text else ""
            stated = f"{name} = {text}: {error}{hint}" if text else f"{name} is not set: run ec2e setup"
            problems[field] = Problem(name, stated)
    return values, problems


def route_names(config: Mapping[str, str]) -> dict[str, str]:
    """The EC2Route that each of the Job Router's active routes stamps, by the router's name for it."""
    found = {}
    for name in re.split(r"[\s,]+", config.get("JOB_ROUTER_ROUTE_NAMES", "")):
        text = config.get(f"JOB_ROUTER_ROUTE_{name}".upper(), "")
        if stamp := re.search(r'^\s*SET\s+EC2Route\s*=?\s*"([^"]+)"', text, re.I | re.M):
            found[name] = stamp[1]
    return found


def _route(config: Mapping[str, str], name: str, site_problems: list[Problem]) -> tuple[Route, list[Problem]]:
    prefix = f"EC2E_ROUTE_{name}_"
    own = {k: knob for k, knob in (ROUTE_KNOBS | LIMIT_KNOBS).items() if config.get((prefix + k).upper())}
    inherited, bad_inherited = _read(config, {k: knob for k, knob in ROUTE_KNOBS.items() if k not in own})
    values, bad = _read(config, own, prefix)
    limits = Limits(**{k.lower(): values.pop(k.lower()) for k in LIMIT_KNOBS if k in own})
    problems = [*site_problems, *bad_inherited.values(), *bad.values()]
    problem = problems[0] if problems else None
    return Route(
        name=name, limits=limits, own=frozenset(own), problem=problem, **inherited, **values
    ), problems


def _default_broker_id(config: Mapping[str, str]) -> str:
    schedd = f"{config.get('SCHEDD_NAME', '')}@{config.get('FULL_HOSTNAME', '')}".lower()
    readable = re.sub(r"[^a-z0-9]+", "-", schedd.partition(".")[0]).strip("-")[:30]
    return f"{readable or 'broker'}-{hashlib.sha256(schedd.encode()).hexdigest()[:6]}"


def load(config: Mapping[str, str]) -> Settings:
    """`config` has HTCondor's expanded values, by upper-case name. Bad values become `problems`."""
    values, bad = _read(config, BROKER_KNOBS)
    limits, bad_limits = _read(config, LIMIT_KNOBS)
    site_problems = [*bad.values(), *bad_limits.values()]
    values["broker_id"] = values["broker_id"] or _default_broker_id(config)
    routes, problems = {}, list(site_problems)
    for name in route_names(config).values():
        routes[name], found = _route(config, name, site_problems)
        problems += found
    return Settings(limits=Limits(**limits), routes=routes, problems=tuple(dict.fromkeys(problems)), **values)


def load_agent(config: Mapping[str, str]) -> AgentSettings:
    values, bad = _read(config, AGENT_KNOBS)
    return AgentSettings(problems=tuple(bad.values()), **values)


def unknown_knobs(config: Mapping[str, str]) -> list[Problem]:
    """EC2E_ knobs that nothing reads: most are misspelt."""
    known = [f"EC2E_{k}" for k in (*BROKER_KNOBS, *LIMIT_KNOBS, *ROUTE_KNOBS, *AGENT_KNOBS, *SHIPPED_MACROS)]
    for route in route_names(config).values():
        known += [f"EC2E_ROUTE_{route.upper()}_{k}" for k in (*ROUTE_KNOBS, *LIMIT_KNOBS)]
    problems = []
    for name in sorted(config):
        if name.startswith("EC2E_") and name not in known and config[name]:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            advice = f"did you mean {close[0]}?" if close else "remove it"
            problems.append(Problem(name, f"{name} is not a knob of EC2E or of an active route: {advice}"))
    return problems
