"""The broker's metrics in Prometheus's text format."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ec2e.protocol.commands import START_BUCKETS, Metrics
from ec2e.protocol.failures import Cause, fault

ROUTE_STATES = ("ready", "starting", "drained", "blocked", "broken", "spent")

_Samples = Iterable[tuple[Sequence[str], float]]


def text(metrics: Metrics | None, router_is_up: bool) -> str:
    """With no metrics, the broker is down."""
    registry = CollectorRegistry()
    registry.register(_Snapshot(metrics, router_is_up))
    return generate_latest(registry).decode()


def write(path: str, metrics: Metrics, router_is_up: bool) -> None:
    """node_exporter reads only *.prom, so it never sees half a file. A link in its place is replaced."""
    try:
        descriptor, partial = tempfile.mkstemp(prefix=".ec2e-", dir=os.path.dirname(path))
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                os.fchmod(descriptor, 0o644)
                file.write(text(metrics, router_is_up))
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        raise fault(Cause.SETTING, f"EC2E_METRICS_FILE = {path}: {error.strerror}") from error


class _Snapshot(Collector):
    def __init__(self, metrics: Metrics | None, router_is_up: bool) -> None:
        self._metrics = metrics
        self._router_is_up = router_is_up

    def collect(self) -> Iterator[Metric]:
        yield _gauge("up", "Whether the broker answered.", "", [((), self._metrics is not None)])
        yield _gauge("job_router_up", "Whether the Job Router runs.", "", [((), self._router_is_up)])
        if self._metrics:
            yield from _of_work(self._metrics)
            yield from _of_money(self._metrics)
            yield from _of_faults(self._metrics)


def _of_work(metrics: Metrics) -> Iterator[Metric]:
    overview = metrics.overview
    yield _gauge("updated_timestamp_seconds", "When these metrics were taken.", "", [((), metrics.date)])
    yield _gauge("jobs", "Jobs in the queue that have been routed.", "route state", _pairs(metrics.jobs))
    yield _gauge("jobs_waiting", "Jobs by why they wait.", "route reason", _pairs(metrics.waiting))
    instances = Counter((i.route, i.type, i.market, i.state) for i in overview.instances)
    yield _gauge("instances", "Instances.", "route type market state", instances.items())
    cpus = Counter({(route.name, state): 0 for route in overview.routes for state in ("used", "free")})
    for instance in overview.instances:
        cpus[instance.route, "used"] += instance.used_cpus
        cpus[instance.route, "free"] += instance.cpus - instance.used_cpus
    yield _gauge("cpus", "The instances' cpus.", "route state", cpus.items())
    starts = HistogramMetricFamily(
        "ec2e_time_to_start_seconds", "From a job's routing or requeueing to its start.", labels=["route"]
    )
    for route, histogram in metrics.starts.items():
        bounds = [*(str(float(bound)) for bound in START_BUCKETS), "+Inf"]
        starts.add_metric(
            [route], list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total
        )
    yield starts
    backlog = [((), metrics.schedd_backlog)]
    yield _gauge("schedd_backlog", "The broker's requests that the schedd has not answered.", "", backlog)


def _of_money(metrics: Metrics) -> Iterator[Metric]:
    hourly = [((route.name,), route.dollars_per_hour) for route in metrics.overview.routes]
    yield _gauge("hourly_cost_dollars", "The instances' price, with disks and addresses.", "route", hourly)
    budgets = {(b.scope, b.name, b.period, b.route): b for b in metrics.overview.budgets}
    labels = "scope name period route"
    yield _gauge("spend_dollars", "Estimated spend.", labels, ((k, b.spent) for k, b in budgets.items()))
    limits = [(key, budget.limit) for key, budget in budgets.items() if budget.limit is not None]
    yield _gauge("budget_dollars", "The limit on that spend.", labels, limits)
    stopped = [(key, budget.waiting) for key, budget in budgets.items() if budget.limit is not None]
    yield _gauge("budget_waiting_jobs", "Jobs that wait because that budget is spent.", labels, stopped)


def _of_faults(metrics: Metrics) -> Iterator[Metric]:
    overview = metrics.overview
    states = [((r.name, state), r.state == state) for r in overview.routes for state in ROUTE_STATES]
    yield _gauge("route_state", "1 for the state that the route is in.", "route state", states)
    yield _gauge("problems", "Problems that ec2e status lists.", "", [((), len(overview.problems))])
    failures = _pairs(metrics.launch_failures)
    yield _counter("launch_failures", "Launches that fell short, and failed boots.", "route cause", failures)
    reclaims = (((route,), count) for route, count in metrics.reclaims.items())
    yield _counter("spot_reclaims", "Spot instances that EC2 took back.", "route", reclaims)
    errors = (((cause,), count) for cause, count in metrics.aws_errors.items())
    yield _counter(
        "aws_errors", "The broker's calls to AWS that failed after their retries.", "cause", errors
    )


def _pairs(counts: Mapping[str, Mapping[str, int]]) -> _Samples:
    return (((outer, inner), count) for outer, own in counts.items() for inner, count in own.items())


def _gauge(name: str, meaning: str, labels: str, samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"ec2e_{name}", meaning, labels=labels.split()), samples)


def _counter(name: str, meaning: str, labels: str, samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"ec2e_{name}", meaning, labels=labels.split()), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(labels, float(value))
    return family
