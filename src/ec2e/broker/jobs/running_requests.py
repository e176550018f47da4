"""Decides which of the running jobs' requests are answered, and shares out the workers that answer them."""

import logging
from functools import partial

from ec2e.broker.actions import LANES, AnswerPathQuestion
from ec2e.broker.context import Context
from ec2e.broker.records import Attempt
from ec2e.broker.storage.transfer_limiter import TransferLimiter
from ec2e.loop import Done, Gives
from ec2e.protocol.messages import MAX_REQUESTS, JobRequest
from ec2e.protocol.ports import Progress
from ec2e.protocol.shared_paths import PathQuestion

log = logging.getLogger(__name__)


class JobRequests:
    def __init__(self, context: Context) -> None:
        self._c = context
        self._limiter = TransferLimiter(context, LANES["requests"])
        self._unanswered: dict[str, set[str]] = {}  # by attempt

    def heard(self, request: JobRequest) -> None:
        """Who asks, and on what terms, comes from the records. A request that is dropped is sent again."""
        attempt = self._c.records.attempts.get(request.attempt)
        if not attempt or attempt.ended or attempt.instance != request.instance:
            return
        unanswered = self._unanswered.get(attempt.id, set())
        has_room = request.request not in unanswered and len(unanswered) < MAX_REQUESTS
        if has_room and (action := self._action_for(request, attempt)):
            self._unanswered[attempt.id] = unanswered | {request.request}
            self._limiter.do(attempt.owner, attempt.job, action, partial(self._answered, request, attempt))

    def _action_for(self, request: JobRequest, attempt: Attempt) -> Gives[None] | None:
        """None if the attempt may not ask this."""
        progress = Progress(patience=self._c.settings.stall_timeout)
        match request.question:
            case PathQuestion() if attempt.shared_paths:
                return AnswerPathQuestion(request, attempt.job, attempt.shared_paths, progress)
        return None

    def _answered(self, request: JobRequest, attempt: Attempt, done: Done[None]) -> None:
        self._unanswered[attempt.id].remove(request.request)
        if not self._unanswered[attempt.id]:
            del self._unanswered[attempt.id]
        if done.failure:
            log.warning("job %s: its request must wait. %s", attempt.job, done.failure.reason)
