"""Performs the core's actions, on the real machine and the real AWS clients."""

import io
from collections.abc import Mapping
from pathlib import Path

from ec2e.agent import actions as act
from ec2e.agent import checks, logs, processes
from ec2e.agent.accounts import account
from ec2e.agent.containers import Containers
from ec2e.agent.job import Job
from ec2e.agent.process import Host, Seat
from ec2e.agent.slots import Slots
from ec2e.aws.metadata import MetadataClient
from ec2e.protocol.failures import Cause, fault
from ec2e.protocol.messages import VERSION, Report, TailReply, TailRequest, encode
from ec2e.protocol.names import Names
from ec2e.protocol.ports import Cancelled, NoSuchQueue, Progress, Queues, Received, Store
from ec2e.sandbox.helper import Helper
from ec2e.sandbox.instance import InstanceSide
from ec2e.settings import AgentSettings
from ec2e.settings.syntax import words


class Performer:
    def __init__(
        self,
        settings: AgentSettings,
        config: Mapping[str, str],
        names: Names,
        metadata: MetadataClient,
        queues: Queues,
        store: Store,
        helper: Helper,
        slots: Slots,
    ) -> None:
        self._settings = settings
        self._config = config
        self._names = names
        self._metadata = metadata
        self._queues = queues
        self._store = store
        self._slots = slots
        threads = words(config.get("STARTER_NUM_THREADS_ENV_VARS", ""))
        self.host = Host(metadata.instance_id(), metadata.instance_type(), threads)
        self._inbox = names.inbox(self.host.instance)
        home = Path(settings.agent_dir)
        self._scratch, images = home / "scratch", home / "images"
        for directory in (self._scratch, images):
            directory.mkdir(0o711, exist_ok=True)
        plugins = words(config.get("FILETRANSFER_PLUGINS", ""))
        self._sandboxes = InstanceSide(helper, store, names, home / "cache", settings.cache_mb, plugins)
        self._containers = Containers(settings.apptainer, images)
        self._jobs: dict[str, Job] = {}
        self._progress: dict[str, Progress] = {}

    def perform(self, action: act.Action) -> object:
        try:
            return (
                self._on_attempt(action) if isinstance(action, act.OnAttempt) else self._on_instance(action)
            )
        except Cancelled:
            return None
        except NoSuchQueue as error:
            raise fault(Cause.OUTAGE, f"there is no queue {error}") from error

    def _on_instance(self, action: act.Action) -> object:
        match action:
            case act.CheckMachine():
                hardware = checks.check_machine(self._settings, self._config)
                self._slots.fetching.wait()
                return hardware
            case act.Receive(wait):
                return self._receive(wait)
            case act.Acknowledge(receipts):
                self._queues.acknowledge(self._inbox, receipts)
            case act.Send(report):
                self._send(report)
            case act.Tail(request):
                self._send(self._tail(request))
            case act.SendLogs():
                text = logs.gather(Path(self._config["LOG"]))
                self._store.put(self._names.logs(self.host.instance), io.BytesIO(text))
            case act.PollNotices():
                return act.Notices(self._metadata.spot_notice() or "", self._metadata.rebalance_advised())
            case act.MeasureMemory():
                census = processes.census()
                return {id: job.measure_memory(census) for id, job in list(self._jobs.items())}
        return None

    def _on_attempt(self, action: act.OnAttempt) -> object:
        id = action.attempt
        match action, self._jobs.get(id):
            case act.Prepare() as prepare, _:
                return self._prepare(prepare)
            case act.Interrupt(), _:
                self._progress_of(id).cancelled.set()
            case act.Clean(), _:
                self._progress.pop(id, None)
                self._clean(id)
            case act.Run(), Job() as job:
                return job.run(self._slots)
            case act.Signal(number=number), Job() as job:
                job.signal(number)
            case act.UploadCheckpoint(evicted=evicted), Job() as job:
                job.upload_checkpoint(evicted)
                return True
            case act.UploadResult(exit=exit), Job() as job:
                return job.upload_result(exit, self._progress_of(id))
            case act.PushStreams() | act.FlushStreams(), Job() as job:
                return job.push_streams()
            case act.MeasureUsage(), Job() as job:
                return job.measure_usage()
        return None

    def _prepare(self, action: act.Prepare) -> act.Terms:
        id = action.attempt
        self._clean(id)  # what a try that met an outage left
        user = account(f"{self._settings.job_account_prefix}{action.slot}")
        seat = Seat(self.host, action.slot, str(self._scratch / f"dir_{id}"), action.gpus)
        progress = self._progress_of(id)
        job = self._jobs[id] = Job(
            self._sandboxes.open(action.placement, progress), seat, user, self._containers
        )
        return job.prepare(progress)

    def _progress_of(self, id: str) -> Progress:
        """An Interrupt may overtake its step."""
        return self._progress.setdefault(id, Progress())

    def _clean(self, id: str) -> None:
        if job := self._jobs.pop(id, None):
            job.clean()

    def _receive(self, wait: int) -> list[Received] | None:
        try:
            return self._queues.receive(self._inbox, wait)
        except NoSuchQueue:
            return None

    def _tail(self, request: TailRequest) -> TailReply:
        job = self._jobs.get(request.attempt)
        offset, data = job.tail(request.stream, request.offset) if job else (max(0, request.offset), b"")
        instance = self.host.instance
        return TailReply(
            version=VERSION, instance=instance, request=request.request, offset=offset, data=data
        )

    def _send(self, message: Report | TailReply) -> None:
        self._queues.send(self._names.status_queue, [encode(message)])
