"""The broker's decisions, as one function from events to actions. It does no I/O and reads no clock.

A job passes through: dispatch (waits, is claimed), transfers (input), dispatch again (is placed), attempts
(runs), transfers (output), endings (its ad) and journal (its log). `claims` steers it through them.
An instance passes through launches and instances, watched by survey.
"""

import logging
from collections.abc import Callable, Sequence

from ec2e.broker import timings
from ec2e.broker.actions import Command, Reconfigured, Stop
from ec2e.broker.answers import Answers
from ec2e.broker.attempts import Attempts
from ec2e.broker.billing import Billing
from ec2e.broker.claims import Claims
from ec2e.broker.context import Context
from ec2e.broker.dispatch import Dispatcher
from ec2e.broker.instances import Instances
from ec2e.broker.journal import Journal
from ec2e.broker.launches import Launches
from ec2e.broker.link import ScheddLink
from ec2e.broker.reasons import Reasons
from ec2e.broker.records import Records
from ec2e.broker.routes import Routes
from ec2e.broker.status_queue import Message, StatusQueue
from ec2e.broker.survey import Surveyor
from ec2e.broker.sweeper import Sweeper
from ec2e.broker.transfers import Transfers
from ec2e.loop import Action, Done
from ec2e.protocol.messages import Report, TailReply
from ec2e.protocol.source import Status
from ec2e.protocol.work import JobId
from ec2e.settings import Settings

log = logging.getLogger(__name__)

FIXED_AT_START = ("broker_id", "region", "bucket", "socket", "database", "broker_log")


class Broker:
    def __init__(self, settings: Settings, records: Records, new_id: Callable[[], str], now: float) -> None:
        self.finished = False
        self.wants_restart = False
        self._next_settings: Settings | None = None  # needs a restart, which waits until nothing is out
        self._c = c = Context(settings, records, new_id, now)
        self._link = link = ScheddLink(c)
        self._routes = routes = Routes(c, link)
        self._journal = journal = Journal(c, link)
        self._billing = billing = Billing(c, routes)
        self._attempts = attempts = Attempts(c, billing)
        self._instances = instances = Instances(c, routes, attempts)
        self._launches = launches = Launches(c, routes, instances)
        self._status = StatusQueue(c, routes, self._heard)
        self._surveyor = Surveyor(c, routes, attempts, instances, launches, self._status)
        self._transfers = transfers = Transfers(c, link, routes, attempts)
        self._claims = claims = Claims(c, link, routes, attempts, journal, transfers)
        self._dispatcher = Dispatcher(
            c, routes, billing, attempts, instances, launches, self._surveyor, claims
        )
        self._reasons = Reasons(c, link, routes, attempts, journal, transfers, claims, self._dispatcher)
        self._sweeper = Sweeper(c, self._dispatcher)
        self._answers = Answers(c, link, routes, billing, attempts, transfers, self._reasons)
        c.touched.update(dict.fromkeys(attempts.of_job))
        c.later(0, self._tick)

    @property
    def settings(self) -> Settings:
        return self._c.settings

    def step(self, events: Sequence[Done | Command | Reconfigured | Stop], now: float) -> list[Action]:
        c = self._c
        c.now = now
        self._status.note_time()
        for event in events:
            match event:
                case Done():
                    c.finish(event)
                case Command():
                    self._answers.answer(event)
                case Reconfigured():
                    self._reconfigure(event.settings)
                case Stop():
                    self.finished = True
        c.run_timers()
        if self._link.synced:
            self._advance_jobs()
            if c.replan:
                self._dispatcher.run()
                self._advance_jobs()
                c.replan = False
        self._attempts.flush()
        self._journal.flush()
        self._link.flush()
        return c.take_actions()

    def next_wake(self, now: float) -> float:
        return self._c.next_timer

    def _advance_jobs(self) -> None:
        c = self._c
        while c.touched:
            touched, c.touched = c.touched, {}
            for job in touched:
                self._advance(job)

    def _advance(self, job_id: JobId) -> None:
        c = self._c
        job = c.jobs.get(job_id)
        if claim := c.records.claims.get(job_id):
            self._claims.advance(claim)
        elif job and job.claimed:
            self._claims.adopt(job)
        elif job_id in c.records.pasts and (not job or job.status is Status.COMPLETED):
            c.records.pasts.drop(job_id)
            c.garbage = True
        if attempt := self._attempts.of_job.get(job_id):
            self._transfers.tend(c.records.attempts[attempt])
        self._dispatcher.consider(job_id)
        self._reasons.stale[job_id] = None

    def _heard(self, message: Message) -> None:
        if isinstance(message, Report):
            self._instances.reported(message)
            self._answers.reported(message)
        elif isinstance(message, TailReply):
            self._answers.tailed(message)
        else:
            self._instances.spoke_wrongly(message)

    def _tick(self) -> None:
        c, records = self._c, self._c.records
        c.later(timings.TICK, self._tick)
        c.replan = True
        if c.settings.region and c.settings.bucket:
            wanted = self._dispatcher.wanted_routes()
            self._status.tick()
            self._routes.tick(wanted)
            self._billing.tick()
            self._launches.tick(wanted)
            self._instances.tick()
            self._surveyor.tick(wanted)
            self._attempts.tick()
            if self._link.synced:
                self._sweeper.tick()
        if self._link.synced:
            self._reasons.tick()
        if self._next_settings and not (records.claims or records.instances or records.launches):
            self.finished = self.wants_restart = True

    def _reconfigure(self, new: Settings) -> None:
        c, old = self._c, self._c.settings
        self._next_settings, self._answers.notices = None, ()
        if set(new.problems) - set(old.problems):
            self._answers.notices = tuple(
                f"Kept the old settings: {problem.message}" for problem in new.problems
            )
        elif fixed := [f"EC2E_{k.upper()}" for k in FIXED_AT_START if getattr(new, k) != getattr(old, k)]:
            self._next_settings = new
            self._answers.notices = (
                f"{', '.join(fixed)} changed: the new settings apply once nothing is out",
            )
        else:
            log.info("new settings apply")
            c.settings = new
            self._routes.reconfigured(old.routes)
            c.touched.update(dict.fromkeys(c.jobs))
        for notice in self._answers.notices:
            log.error("%s", notice)
