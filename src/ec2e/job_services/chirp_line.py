"""One attempt's chirp questions to the submit host, and the delayed attributes that wait to be sent."""

import itertools
import threading
from collections.abc import Callable

from ec2e.protocol.chirp import MAX_ATTRIBUTES, ChirpAnswer, ChirpQuestion, ChirpWant, SetAttributes
from ec2e.protocol.failures import Fault
from ec2e.protocol.ports import Cancelled
from ec2e.protocol.work import Work

# A job that ends within the first delay sends nothing, since what is unsent travels with the result.
FIRST_DELAY_SECONDS, DELAY_SECONDS = 1.0, 5.0


class JobChirp:
    def __init__(
        self, work: Work, ask: Callable[[ChirpQuestion], ChirpAnswer], halted: threading.Event
    ) -> None:
        assert work.files.chirp
        self.terms = work.files.chirp
        self._ad, self._ask, self._halted = work.ad, ask, halted
        self._sequence = itertools.count(1)
        self._asking = threading.Lock()
        self._lock = threading.Lock()
        self._delayed: dict[str, tuple[str, str]] = {}  # the name and the value, by the name in lower case
        self._unsent: dict[str, tuple[str, str]] = {}
        self._sender: threading.Thread | None = None
        self._hurry = threading.Event()

    def ask(self, want: ChirpWant) -> ChirpAnswer:
        with self._asking:
            return self._ask(ChirpQuestion(next(self._sequence), want))

    def set_now(self, name: str, source: str) -> ChirpAnswer:
        with self._lock:
            self._unsent.pop(name.lower(), None)  # or the older value would follow this one
        return self.ask(SetAttributes({name: source}))

    def set_delayed(self, name: str, source: str) -> bool:
        """False for one whose name is not allowed, or that is one too many."""
        key = name.lower()
        with self._lock:
            has_room = key in self._delayed or len(self._delayed) < self.terms.max_delayed
            if not has_room or not self.terms.delayable({name: source}):
                return False
            self._delayed[key] = self._unsent[key] = name, source
        self._start_sender()
        return True

    def get_delayed(self, name: str) -> str | None:
        if found := self._delayed.get(name.lower()):
            return found[1]
        return next((source for own, source in self._ad.items() if own.lower() == name.lower()), None)

    def unsent(self) -> dict[str, str]:
        with self._lock:
            return dict(self._unsent.values())

    def flush(self, seconds: float) -> None:
        """Sends the delayed attributes now, for a run that will have no result to carry them."""
        self._hurry.set()
        if sender := self._start_sender():
            sender.join(seconds)

    def _start_sender(self) -> threading.Thread | None:
        with self._lock:
            if self._unsent and not self._sender:
                self._sender = threading.Thread(target=self._send_delayed, name="chirp", daemon=True)
                self._sender.start()
            return self._sender

    def _send_delayed(self) -> None:
        self._hurry.wait(FIRST_DELAY_SECONDS)
        try:
            while not self._halted.is_set() and self._send_some():
                self._hurry.wait(DELAY_SECONDS)
        except (Fault, Cancelled):
            with self._lock:
                self._sender = None  # The job's next attribute, or a flush, tries again.

    def _send_some(self) -> bool:
        with self._asking:
            with self._lock:
                if not (batch := dict(itertools.islice(self._unsent.items(), MAX_ATTRIBUTES))):
                    self._sender = None
                    return False
            self._ask(ChirpQuestion(next(self._sequence), SetAttributes(dict(batch.values()), delayed=True)))
        with self._lock:
            self._unsent = {key: pair for key, pair in self._unsent.items() if batch.get(key) != pair}
        return True
