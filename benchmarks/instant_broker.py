"""A broker for condor_master to run, with a stand-in for its cloud.

Its core, loop, database, schedd calls, ads in the collector, event logs and files at home are the real ones.
"""

import logging
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

from ec2e import settings
from ec2e.as_user.helper import Helper
from ec2e.broker.actions import LANES, perform
from ec2e.broker.commands.server import CommandServer
from ec2e.broker.core import Broker
from ec2e.broker.costs.actions import ArchiveBills, MakeForecasts, ReportCosts, ReportTimelines
from ec2e.broker.costs.archive import CostArchive
from ec2e.broker.database import Database
from ec2e.broker.monitoring.actions import AdvertiseBroker
from ec2e.broker.monitoring.outlets import Outlets
from ec2e.broker.schedd.actions import (
    AdvertiseSlots,
    AskConcurrency,
    ListRemovals,
    ListSlotDomains,
    MatchLocally,
    SyncSchedd,
    WriteEvents,
)
from ec2e.broker.shared_paths.actions import ApplySteps, AskStanding, AwaitKeepers, FenceAttempt, ListSessions
from ec2e.broker.storage.actions import PullStreams
from ec2e.broker.storage.saved_checkpoints import SavedCheckpoints
from ec2e.channel.sealing import KeyPair
from ec2e.condor import config
from ec2e.condor.schedd import questions
from ec2e.condor.schedd.client import Schedd
from ec2e.protocol.names import Names
from ec2e.sandbox.submit_side.owner_tasks import OwnerTask
from ec2e.sandbox.submit_side.result_copies import ResultCopies
from ec2e.sandbox.submit_side.submit import SubmitSide
from ec2e.shared_paths.home.side import HomePaths
from ec2e.store.pack_sealing import SiteSecret
from ec2e.system import libc
from ec2e.system.garbage import FullCollections
from ec2e.system.loop import Loop, log_to, steady_time
from ec2e.system.read_record import ReadRecord

REAL = (SyncSchedd, WriteEvents, PullStreams, AdvertiseSlots, AdvertiseBroker, ArchiveBills)
REAL += (ApplySteps, AskStanding, AwaitKeepers, FenceAttempt, ListSessions)
REAL += (AskConcurrency, ListRemovals, ListSlotDomains, MatchLocally)
REAL += (MakeForecasts, ReportCosts, ReportTimelines)


def main() -> None:
    libc.use_one_arena()
    sys.path.append(str(Path(__file__).parents[1]))
    from benchmarks.appenders import REQUESTS_FILE, Appenders
    from benchmarks.stand_ins import StandInCloud, StreamStore

    knobs = config.read()
    start = settings.load(knobs)
    log_to(start.broker_log)
    sys.excepthook = lambda *error: logging.critical("the broker has crashed", exc_info=error)
    names, database, store = Names(start.broker_id), Database(start.database), StreamStore()
    schedd = Schedd(start.database)
    helper = Helper(OwnerTask)
    secret, reads = SiteSecret(b"benchmark"), ReadRecord(Path(f"{start.database}.reads"))
    files = SubmitSide(helper, store, names, secret, ResultCopies(Path(f"{start.database}.results")))
    ports = SimpleNamespace(
        names=names,
        config=lambda: knobs,
        schedd=schedd,
        pool=questions,
        files=files,
        checkpoints=SavedCheckpoints(Path(f"{start.database}.checkpoints"), store, names),
        shared_files=HomePaths(helper, store, names, Path(f"{start.database}.applied"), secret, reads),
        archive=CostArchive(f"{start.database}.costs"),
        outlets=Outlets(lambda: knobs),
    )
    appenders = Appenders(Path(start.broker_log).with_name(REQUESTS_FILE))
    cloud = StandInCloud(names, store, database.records, appenders)
    core = Broker(start, database.records, lambda: secrets.token_hex(12), KeyPair(), steady_time())
    loop = Loop(
        core,
        lambda action: perform(action, ports) if isinstance(action, REAL) else cloud.perform(action),
        LANES,
    )
    CommandServer(start.socket, loop.post, lambda: start.admins, lambda *_: None)
    collections = FullCollections()

    def after_step() -> None:
        database.save()
        collections.make_if_due()

    loop.run(after_step)


if __name__ == "__main__":
    main()
