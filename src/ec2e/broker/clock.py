"""The broker's two times: a steady one for timers and records, and the date for ads, logs and the ledger.

So setting the system's clock expires no timeout and changes no bill.
"""

from ec2e.broker.records import Flag, Records

# How far the records' times are ahead of the date. It is saved, so that a restart carries on from there.
LEAD = "clock lead"


class Clock:
    def __init__(self, records: Records, loop_time: float) -> None:
        self._flags = records.flags
        saved = self._flags[LEAD].time if LEAD in self._flags else 0.0
        # The system's clock may also have been set back while no broker ran.
        self._offset = max(saved, _latest_time(records) - loop_time)
        self.now = self._started = loop_time + self._offset
        self.stepped(0.0)

    def advance(self, loop_time: float) -> None:
        self.now = loop_time + self._offset

    def stepped(self, skew: float) -> None:
        """The system's clock is now `skew` ahead of the loop's time."""
        self._lead = self._offset - skew
        if self._lead:
            self._flags.put(LEAD, Flag(self._lead))
        else:
            self._flags.drop(LEAD)

    def surely_between(self, earlier: float, later: float) -> float:
        """Gives the seconds between two times for which this broker has run.

        The system's clock may have been set forward while no broker ran, so that stretch proves nothing.
        """
        return later - max(earlier, self._started)

    def date_of(self, time: float) -> float:
        return time - self._lead

    def time_of(self, date: float) -> float:
        return date + self._lead

    def loop_time_of(self, time: float) -> float:
        return time - self._offset


def _latest_time(records: Records) -> float:
    times = [max(instance.since, instance.billed_until) for instance in records.instances.values()]
    times += [max(attempt.placed, attempt.ended) for attempt in records.attempts.values()]
    times += [launching.last_try for launching in records.launches.values()]
    times += [boots.time for boots in records.boots.values()]
    times += [misfires.time for misfires in records.misfires.values()]
    return max(times, default=0.0)
