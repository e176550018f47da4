"""Adds the instance's calls to S3 and SQS to its reports, so that the broker can bill them."""

from ec2e.aws.meter import Meter
from ec2e.protocol.charges import Traffic
from ec2e.protocol.messages import Report
from ec2e.protocol.structs import replace


class TrafficTotals:
    """Reports carry totals, so one that is lost or doubled changes no bill.

    It needs no lock, since the agent sends one report at a time.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._total = Traffic()
        self._by_attempt: dict[str, Traffic] = {}
        self._reported: set[str] = set()

    def added_to(self, report: Report) -> Report:
        self._meter.hand_over(self._count)
        listed = {status.attempt for status in report.attempts}
        for forgotten in self._reported - listed:
            self._by_attempt.pop(forgotten, None)
        self._reported = listed
        attempts = (replace(s, traffic=self._by_attempt.get(s.attempt, Traffic())) for s in report.attempts)
        return replace(report, attempts=tuple(attempts), traffic=self._total)

    def _count(self, new: dict[str, Traffic]) -> None:
        for attempt, traffic in new.items():
            self._total += traffic
            self._by_attempt[attempt] = self._by_attempt.get(attempt, Traffic()) + traffic
