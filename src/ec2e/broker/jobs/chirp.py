"""Answers running jobs' chirp commands: attributes, log events and files.

Commands are numbered, since an append or a log event is not safe to repeat. An attempt asks one at a time,
and the number is recorded before the act. Delayed attributes that are unsent when a job ends travel in its
result, so no job's end waits for the broker.
"""

import errno
from collections.abc import Callable
from functools import partial

from ec2e.broker.actions import AnswerJob, SendChirpAnswer
from ec2e.broker.context import Context
from ec2e.broker.records import Attempt, Claim, Phase
from ec2e.broker.schedd.event_writer import EventWriter
from ec2e.broker.schedd.link import ScheddLink
from ec2e.loop import Gives
from ec2e.protocol.chirp import ChirpAnswer, ChirpQuestion, FileCall, GetAttribute, LogText, SetAttributes
from ec2e.protocol.events import Remarked
from ec2e.protocol.messages import JobRequest
from ec2e.protocol.ports import AskingJob, Progress
from ec2e.protocol.source import Answer, ReadForJob, WriteForJob

_START_POLL = 0.05


class ChirpRequests:
    def __init__(self, context: Context, link: ScheddLink, event_writer: EventWriter) -> None:
        self._c = context
        self._link = link
        self._event_writer = event_writer

    def heard(
        self, request: JobRequest, question: ChirpQuestion, finish: Callable[[Gives[None] | None], None]
    ) -> None:
        """`finish` is called once, now or later, with the action that replies; None drops the request."""
        c, want = self._c, question.want
        attempt, instance = c.records.attempts.get(request.attempt), c.records.instances.get(request.instance)
        if not attempt or attempt.ended or not instance or question.sequence < attempt.chirps:
            return finish(None)

        def reply(answer: ChirpAnswer) -> None:
            finish(SendChirpAnswer(request, instance.public_key, answer))

        claim = c.records.claims.get(attempt.job)
        if not (claim and claim.attempt == attempt.id and claim.files and (terms := claim.files.chirp)):
            return reply(ChirpAnswer(errno.ETIMEDOUT))
        if not isinstance(want, FileCall) and claim.phase is Phase.PLACED and not claim.started:
            # The job's ad and log must show that it runs before they show what it has said.
            return c.later(_START_POLL, partial(self.heard, request, question, finish))
        again = question.sequence == attempt.chirps
        c.records.attempts.update(attempt.id, chirps=question.sequence)
        match want:
            case FileCall() if terms.files:
                asker = AskingJob(attempt.owner, claim.files, instance.public_key, again=again)
                finish(AnswerJob(request, want, asker, Progress(patience=c.settings.stall_timeout)))
            case SetAttributes(sources, delayed=True):
                self._link.ask(
                    WriteForJob(claim.job, terms.delayable(sources)), lambda _: reply(ChirpAnswer())
                )
            case SetAttributes(sources) if terms.updates:
                self._link.ask(WriteForJob(claim.job, sources), partial(_written, reply))
            case GetAttribute(name) if terms.updates:
                self._link.ask(ReadForJob(claim.job, name), partial(_read, reply))
            case LogText(text) if terms.updates:
                reply(ChirpAnswer() if again else self._log(claim, attempt, text))
            case _:
                reply(ChirpAnswer(errno.EINVAL))

    def _log(self, claim: Claim, attempt: Attempt, text: str) -> ChirpAnswer:
        """Once the run's last event is on its way, no other may follow it."""
        if claim.phase is Phase.PLACED and not attempt.cancelled:
            self._event_writer.add(claim.job, claim, [Remarked(self._c.date, text)])
        return ChirpAnswer()


def _written(reply: Callable[[ChirpAnswer], None], answer: Answer) -> None:
    reply(ChirpAnswer(0 if answer is True else errno.EACCES))


def _read(reply: Callable[[ChirpAnswer], None], answer: Answer) -> None:
    found = isinstance(answer, str)
    reply(
        ChirpAnswer(data=str(answer).encode(errors="surrogateescape")) if found else ChirpAnswer(errno.ENOENT)
    )
