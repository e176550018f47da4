"""Deletes from S3 whatever no record needs, however it came to be left there."""

from ec2e.broker import timings
from ec2e.broker.actions import DeleteObjects, ListObjects
from ec2e.broker.context import Context
from ec2e.broker.jobs.dispatch import Dispatcher
from ec2e.loop import Done

KEYS_PER_SECOND = 500  # a long listing is repeated less often


class Sweeper:
    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._c = context
        self._dispatcher = dispatcher
        self._busy = self._failed = False
        self._not_before = 0.0
        self._due = 0.0
        self._last_needed: dict[str, float] = {}  # of shared inputs

    @property
    def behind(self) -> bool:
        """False while S3 refuses, which may be for good."""
        return (self._busy or self._c.garbage or not self._due) and not self._failed

    def tick(self) -> None:
        c = self._c
        if not self._busy and c.now >= self._not_before and (c.garbage or c.now >= self._due):
            self._busy, c.garbage = True, False
            c.do(ListObjects(), self._listed)

    def _listed(self, done: Done) -> None:
        c = self._c
        keys: list[str] = done.result or []
        self._not_before = c.now + max(timings.SWEEP_SOON, len(keys) / KEYS_PER_SECOND)
        self._due = c.now + timings.SWEEP_IDLE
        attempts = {key: c.names.attempt_of(key) for key in keys}
        live, kept = self._needed()
        unneeded = tuple(
            key for key, attempt in attempts.items() if attempt and attempt not in live and key not in kept
        )
        shared = self._unneeded_shared([key for key, attempt in attempts.items() if attempt is None])
        if unneeded or shared:
            c.do(DeleteObjects(unneeded, shared), self._finished)
        else:
            self._finished(done)

    def _finished(self, done: Done) -> None:
        self._busy, self._failed = False, bool(done.failure)
        if done.failure:
            self._c.garbage = True
            self._not_before = self._c.now + timings.RESEND

    def _needed(self) -> tuple[set[str], set[str]]:
        """Attempts whose objects all stay, and single keys. An id is recorded before it has an object."""
        records, names = self._c.records, self._c.names
        live = {claim.attempt for claim in records.claims.values()} | set(records.attempts)
        kept = {names.checkpoint(attempt) for past in records.pasts.values() for attempt in past.checkpoints}
        return live, kept | {names.result(past.kept) for past in records.pasts.values() if past.kept}

    def _unneeded_shared(self, keys: list[str]) -> tuple[str, ...]:
        c = self._c
        if not keys:
            self._last_needed.clear()
            return ()
        used = {key for claim in c.records.claims.values() for key in claim.shared}
        used |= {key for attempt in c.records.attempts.values() for key in attempt.shared}
        self._last_needed = {key: c.now if key in used else self._last_needed.get(key, c.now) for key in keys}
        # A job that waits has not yet said which it uses.
        waiting = {group.owner for group, _, _ in self._dispatcher.queue.lanes()}

        def may_go(key: str) -> bool:
            owner = c.names.owner_of(key)
            rested = c.now > self._last_needed[key] + timings.SHARED_INPUT_REST
            return key not in used and (rested or owner not in waiting)

        if any(key not in used and not may_go(key) for key in keys):
            self._due = c.now + timings.RESEND
        return tuple(filter(may_go, keys))
