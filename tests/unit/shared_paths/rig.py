"""Runs commands on real FUSE, against real helpers and a store in memory. It needs root."""

import contextlib
import grp
import itertools
import os
import pwd
import shutil
import subprocess
import threading
import time

from msgspec.structs import replace

from ec2e import shipped
from ec2e.channel.instance import Caller
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.leases import Lease, Recall
from ec2e.protocol.messages import Usage
from ec2e.protocol.path_steps import Batch, LockQuestion, Standing
from ec2e.protocol.ports import Cancelled, Progress
from ec2e.protocol.work import SharedPaths
from ec2e.settings.knobs import ROUTE_KNOBS
from ec2e.shared_paths.home.side import HomePaths
from ec2e.shared_paths.instance.side import InstancePaths, JobPaths
from ec2e.store.cache import Cache
from ec2e.store.packs import Packs
from ec2e.system.named_secrets import NamedSecrets
from ec2e.system.read_record import ReadRecord
from tests.fakes.channel import FakeBroker
from tests.unit.sandbox.rig import ACCOUNT, NAMES, OWNER, SITE_SECRET, give, shell

NEIGHBOUR = "bin"
EXCLUDE = tuple(ROUTE_KNOBS["SHARED_EXCLUDE"].default.split())
# A job's own /etc/passwd does not have them all.
_ACCOUNTS = {account.pw_name: account for account in pwd.getpwall()}
_POLL_SECONDS = 0.005
_INIT = """
import os, sys
listener = intercept()
assert listener >= 0
if not (job := os.fork()):
    os.execvp("sh", ["sh", "-ec", sys.argv[1]])
_thread.start_new_thread(serve, (listener,))
os._exit(os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
"""
_attempts = itertools.count()


class Instance:
    def __init__(self, top, store):
        top.mkdir()
        self.top, self.store, self.runs = top, store, {}
        self.cache = Cache(top / "cache", 2**28)
        self.side = InstancePaths(store, NAMES, top / "agent", Packs(store, NAMES, self.cache))
        self.broker = FakeBroker(store, lambda attempt, question: self.runs[attempt].asked(question))


class Site:
    """A submit host. `share` is its shared path."""

    def __init__(self, instances, helper, top):
        self.instances, self.instance, self.store = instances, instances[0], instances[0].store
        self.helper, self.top, self.share = helper, top, top / "share"
        self.share.mkdir()
        give(self.share, OWNER)
        owner = pwd.getpwnam(OWNER)
        ids = {
            "uid": owner.pw_uid,
            "gid": owner.pw_gid,
            "groups": ((owner.pw_gid, grp.getgrgid(owner.pw_gid).gr_name),),
        }
        self.shared = SharedPaths((str(self.share),), EXCLUDE, OWNER, "/nonexistent", **ids)
        self.secret, self.reads = SITE_SECRET, ReadRecord(top / "reads")
        self.key_files = NamedSecrets(top / "keyfiles", lambda account, paths: [])
        self.home = self._new_home()
        self.is_up = True
        self.runs, self._processes = [], []

    def at_home(self, script, user=OWNER):
        return shell(user, self.share, script)

    def spawn(self, *command, user=OWNER):
        """Starts a command at home, with pipes."""
        account = _ACCOUNTS[user]
        # The process changes directory itself, as the test's own process must not wait for its own mount.
        wrapped = ["sh", "-c", 'cd "$0" && exec "$@"', self.share, *command]
        ids = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        options = {"cwd": "/", "umask": 0o022, "env": {"PATH": os.defpath}, "text": True}
        self._processes.append(process := subprocess.Popen(wrapped, **ids, **pipes, **options))
        return process

    def start(self, job=None, likely=(), instance=0, **terms):
        """Only a job that is alone has leases."""
        earlier = [run for run in self.runs if run.last_lease and not run.is_fenced]
        self.runs.append(
            new := Run(self, self.instances[instance], job, replace(self.shared, **terms), likely)
        )
        for run in earlier:
            run.paths.recall(Recall(run.last_lease))
        return new

    def run(self, script, **terms):
        """A whole job. Gives its output."""
        run = self.start(**terms)
        output = run.shell(script)
        run.finish()
        return output

    def restart(self):
        old, self.home = self.home, self._new_home()
        old.close()

    def _new_home(self):
        return HomePaths(
            self.helper, self.store, NAMES, self.top / "receipts", self.secret, self.reads, self.key_files.of
        )

    def close(self):
        for process in self._processes:
            process.kill()
        for run in self.runs:
            run.close()
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                pass
        self.home.close()
        self.reads.close()
        self.store.objects.clear()
        self.store.calls.clear()


class Run:
    """One attempt. It also plays the broker's part in answering its calls."""

    def __init__(self, site, instance, job, shared, likely):
        number = next(_attempts)
        self.site, self.instance, self.shared, self.job = site, instance, shared, job or f"{number}.0"
        self.attempt, self.killed = f"attempt{number}", threading.Event()
        self.questions = []  # every call
        self.landed = {}  # steps, by number
        self.doubles_calls = self.is_fenced = False
        self.gets_leases, self.last_lease = True, 0
        self.directory = instance.top / self.attempt
        instance.runs[self.attempt] = self
        account = pwd.getpwnam(ACCOUNT)
        ids = account.pw_uid, account.pw_gid
        self.caller = Caller(instance.broker.channel, self.attempt)
        self.paths = JobPaths(
            instance.side,
            self.caller,
            shared,
            ids,
            self.directory,
            self.killed.set,
            map(str, likely),
            self.job,
        )

    @property
    def usage(self):
        return self.paths.with_figures(Usage())

    def asked(self, question):
        self.questions.append(question)
        if not self.site.is_up:
            raise fault(Cause.OUTAGE, "the submit host is down")
        if self.doubles_calls:
            self.ask(question)
        return self.ask(question)

    def ask(self, question):
        call = self.attempt, question, self.job, self.shared, Progress()
        if isinstance(question, Batch):
            return self._applied(question, self.site.home.apply(*call))
        if isinstance(question, LockQuestion):
            while not (outcome := self.site.home.lock_outcome(*call)):
                time.sleep(_POLL_SECONDS)
            return outcome
        return self.site.home.answer(*call)

    def spawn(self, *command):
        return self.paths.call_inside(lambda: self.site.spawn(*command, user=ACCOUNT))

    def command(self, *command, status=0):
        process = self.spawn(*command)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == status, (output, self.paths.failure)
        return output

    def shell(self, script, status=0):
        return self.command("sh", "-ec", script, status=status)

    def spawn_under_init(self, script):
        """As the launch hook starts a job, so that sync and a directory's flock reach the mount."""
        hook = (shipped.HOOKS / "shared_calls.py").read_text()
        return self.spawn(
            "unshare", "-Uc", "--keep-caps", "python3", "-Wignore", "-ISc", hook + _INIT, script
        )

    def flush(self):
        """As before a call of chirp."""
        self.paths.flush()

    def checkpoint(self):
        self._end_run()
        self.paths.resume()

    def fence(self):
        """Gives why the attempt's exit cannot stand, if it cannot."""
        self.is_fenced = True
        return self.site.home.fence(self.attempt, Progress())

    def finish(self):
        """Raises the Fault that would hold the job or run it again."""
        try:
            self._end_run()
        except Cancelled:
            assert self.paths.failure, "its writes did not land"
        if failure := self.fence() or self.paths.failure:
            raise Fault(failure)

    def close(self):
        self.paths.close()
        self.fence()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _end_run(self):
        deadline = time.monotonic() + 60
        self.paths.end_run(lambda: time.monotonic() > deadline)

    def _applied(self, batch, outcome):
        if outcome.standing is not Standing.LIVE:
            return outcome
        self.landed.update(enumerate(batch.steps, batch.first))
        is_alone = all(run is self or run.is_fenced for run in self.site.runs)
        if not (batch.wants_lease and self.gets_leases and is_alone) or outcome.failure:
            return outcome
        self.last_lease = max(self.last_lease, batch.returned) + 1
        return replace(outcome, lease=Lease(self.last_lease, batch.wants_lease))
