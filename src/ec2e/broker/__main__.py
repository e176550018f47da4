"""Starts the broker: `python3 -m ec2e.broker`, as condor_master runs it."""

import faulthandler
import functools
import logging
import os
import queue
import secrets
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

from ec2e import __version__, settings
from ec2e.as_user.helper import Helper
from ec2e.aws.ec2 import Ec2Fleets
from ec2e.aws.s3 import Bucket
from ec2e.aws.session import AwsAccount
from ec2e.aws.signing import Signer
from ec2e.aws.sqs import SqsQueues
from ec2e.broker.actions import LANES, BrokerAction, perform
from ec2e.broker.channel.actions import ReceiveCalls
from ec2e.broker.channel.streams import HomeCarrier
from ec2e.broker.commands.server import CommandServer
from ec2e.broker.core import Broker
from ec2e.broker.costs.archive import CostArchive
from ec2e.broker.database import CannotOpen, Database
from ec2e.broker.events import Metered, Reconfigured, Stop
from ec2e.broker.fleet.actions import Receive
from ec2e.broker.monitoring.outlets import Outlets
from ec2e.broker.ports import Ports
from ec2e.broker.storage.saved_checkpoints import SavedCheckpoints
from ec2e.channel.sealing import KeyPair
from ec2e.condor import config, config_lint, routes
from ec2e.condor.schedd import questions
from ec2e.condor.schedd.client import Schedd
from ec2e.protocol.failures import Fault
from ec2e.protocol.names import Names
from ec2e.protocol.structs import replace
from ec2e.sandbox.submit_side.owner_tasks import OwnerTask
from ec2e.sandbox.submit_side.result_copies import ResultCopies
from ec2e.sandbox.submit_side.submit import SubmitSide, find_gone
from ec2e.services.connections.home_streams import serve_connections
from ec2e.services.home import HomeServices
from ec2e.settings import strays
from ec2e.shared_paths.home.side import HomePaths, PathTask
from ec2e.store.pack_sealing import SiteSecret
from ec2e.system import libc
from ec2e.system.garbage import FullCollections
from ec2e.system.loop import Loop, log_to, steady_time
from ec2e.system.named_secrets import NamedSecrets
from ec2e.system.read_record import ReadRecord

log = logging.getLogger("ec2e.broker")


class Daemon:
    def __init__(self) -> None:
        self._hangups: queue.SimpleQueue[None] = queue.SimpleQueue()  # its put is safe in a signal handler
        # The handler comes before the first reading, or a condor_reconfig during the start would be lost.
        signal.signal(signal.SIGHUP, lambda *_: self._hangups.put(None))
        self._config = config.read()
        self._rearm_at = 0.0
        self._collections = FullCollections()

    def _settings(self) -> settings.Settings:
        loaded = config_lint.checked_settings(self._config)
        found = routes.problems(self._config)
        for problem in (*loaded.problems, *found):
            log.warning("%s", problem.message)
        for warning in strays.harmless(self._config):
            log.warning("%s", warning)
        # What is wrong with the router's knobs is the router's to act on, and must not block a change here.
        return loaded

    def run(self) -> None:
        if log_path := settings.load(self._config).broker_log:
            log_to(log_path)
        start = self._settings()
        if not start.database or not start.socket:
            raise CannotOpen("EC2E_DATABASE and EC2E_SOCKET must each be a file's path: run ec2e check")
        log.info("EC2E %s broker %s starting, pid %d", __version__, start.broker_id, os.getpid())
        self._database = Database(start.database)
        names, account = Names(start.broker_id), AwsAccount(start.region)
        helper = Helper(OwnerTask | PathTask)
        key_files = NamedSecrets(Path(f"{start.database}.keyfiles"), partial(find_gone, helper))
        schedd, store = Schedd(start.database, on_secrets=key_files.note), Bucket(account, start.bucket)
        secret = SiteSecret.kept_in(Path(f"{start.database}.secret"))
        reads = ReadRecord(Path(f"{start.database}.reads"))
        shared = HomePaths(
            helper, store, names, Path(f"{start.database}.applied"), secret, reads, key_files.of
        )
        copies = ResultCopies(Path(f"{start.database}.results"))
        files = SubmitSide(helper, store, names, secret, copies, shared.moved_logs)
        queues, ec2 = SqsQueues(account, start), Ec2Fleets(account, start)
        self._queues = queues
        services = HomeServices(helper, Signer(account), start.bucket, secret, reads, key_files.of)
        key = KeyPair()

        def post_traffic() -> None:
            account.meter.hand_over(lambda traffic: self._loop.post(Metered(traffic)))

        def post(event: object) -> None:
            post_traffic()
            self._loop.post(event)

        carrier = HomeCarrier(self._database.records, key, queues, store, names, account.meter.recharge, post)
        streams = carrier.streams
        ports = Ports(
            names=names,
            config=lambda: self._config,
            schedd=schedd,
            pool=questions,
            queues=queues,
            store=store,
            buckets=functools.cache(
                lambda name: store if name == start.bucket else Bucket(account, name, "EC2E_SITE_BUCKET")
            ),
            ec2=ec2,
            files=files,
            checkpoints=SavedCheckpoints(Path(f"{start.database}.checkpoints"), store, names),
            shared_files=shared,
            services=services,
            streams=streams,
            connections=serve_connections(streams),
            archive=CostArchive(f"{start.database}.costs"),
            outlets=Outlets(lambda: self._config),
        )

        def perform_metered(action: BrokerAction[object]) -> object:
            try:
                result = perform(action, ports)
                if isinstance(action, Receive | ReceiveCalls) and isinstance(result, list):
                    carrier.overhear(result)
                return result
            finally:
                post_traffic()

        self._core = Broker(start, self._database.records, lambda: secrets.token_hex(12), key, steady_time())
        self._loop = Loop(self._core, perform_metered, LANES)
        threading.Thread(target=self._serve_hangups, name="config", daemon=True).start()
        for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT):
            signal.signal(number, lambda *_: self._loop.post(Stop()))
        CommandServer(start.socket, self._loop.post, lambda: self._core.settings.admins, streams.open)
        carrier.greet_instances()
        self._loop.run(self._after_step)
        log.info("stopping; jobs and instances carry on")
        self._database.close()
        schedd.close()
        helper.close()
        shared.prepare_for_reboot()

    def _serve_hangups(self) -> None:
        """Reading the configuration runs programs, so neither a signal handler nor the loop does it."""
        while True:
            self._hangups.get()
            try:
                self._reconfigure()
            except Exception:
                log.exception("cannot read the configuration again")

    def _reconfigure(self) -> None:
        try:
            self._config = config.read()
            new = self._settings()
        except Fault as fault:
            new = replace(self._core.settings, problems=(settings.Problem("", fault.failure.detail),))
        self._loop.post(Reconfigured(new))

    def _after_step(self) -> None:
        self._database.save()
        self._queues.reconfigure(self._core.settings)
        self._collections.make_if_due()
        # condor_master restarts a broker that exits, but cannot tell that one hangs.
        if time.monotonic() >= self._rearm_at:
            self._rearm_at = time.monotonic() + 1
            faulthandler.dump_traceback_later(self._core.settings.watchdog_timeout + 1, exit=True)


def main() -> None:
    libc.use_one_arena()
    status = 0
    try:
        Daemon().run()
    except (CannotOpen, Fault) as error:
        log.error("%s", error)
        print(f"ec2e broker: {error}", file=sys.stderr)
        status = 1
    except Exception:
        log.exception("the broker failed")
        status = 1
    # Workers may be in the middle of a transfer. All that matters is saved, so nothing waits for them.
    os._exit(status)


if __name__ == "__main__":
    main()
