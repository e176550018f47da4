"""Runs one submit description on a local slot and on EC2, and reduces each run to what a user can see.

A case is a table in cases/*.toml:
    setup       runs in the submit directory
    script      the body of the executable
    submit      follows the rig's defaults. $(Here) is the submit directory, and $(Server) a web server
    on_ec2      more commands, for that run alone
    jobs        how many
    stopped     true if the job does not end by itself
    attributes  compared beside the usual ones
    ignore      files and attributes that are not compared, or "events"
    reason      a pattern that both hold reasons must have. Without it they must be equal
"""

import itertools
import re
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import htcondor2

from tests.pool.rig import HELD, IDLE
from tests.waiting import wait_for

LOCAL = "+WantAWS = False"
ON_EC2 = "requirements = TARGET.IsEC2 is true"
# After a hold for its output, a starter may keep its slot for the whole lease.
SLOT_PER_JOB = "CLAIM_WORKLIFE = 0\n"
# A job that is sent to a claim which has just ended goes back to idle. The negotiator passes it over
# until the schedd next advertises its idle jobs, which by default is every 300 s.
SLOT_PER_JOB += "SCHEDD_INTERVAL = 5\n"

ATTRIBUTES = (
    "JobStatus",
    "NumJobCompletions",
    "RemoveReason",
    "HoldReason",
    "HoldReasonCode",
    "HoldReasonSubCode",
)
EXIT = ("ExitCode", "ExitBySignal", "ExitSignal", "ExitStatus")
EVENTS = ("SUBMIT", "EXECUTE", "JOB_EVICTED", "JOB_TERMINATED", "JOB_HELD", "JOB_RELEASED", "JOB_ABORTED")
FIELDS = (
    *("TerminatedNormally", "ReturnValue", "TerminatedBySignal", "TerminatedAndRequeued", "Checkpointed"),
    *("HoldReasonCode", "HoldReasonSubCode", "RequestCpus"),
)


def load(name):
    return tomllib.loads((Path(__file__).parent / "cases" / f"{name}.toml").read_text())


def submit_both(rig, case, server=""):
    """The local run's jobs, and EC2's."""
    runs = []
    for where in (LOCAL, f"{ON_EC2}\n{case.get('on_ec2', '')}"):
        files = {"job.sh": f"#!/bin/sh\nPATH=/usr/bin\n{case['script']}\n"} if "script" in case else {}
        directory = rig.directory(files)
        if "setup" in case:
            rig.run(["sh", "-ec", case["setup"]], rig.user, directory)
        text = f"Here = {directory}\nServer = {server}\nexecutable = job.sh\nlog = $(Here)/log\n"
        text += f"should_transfer_files = YES\n{where}\n{case.get('submit', '')}"
        runs.append(rig.submit_many(text, directory=directory, count=case.get("jobs", 1)))
    return runs


def submit_all(rig, cases, server=""):
    """Gives `submit_both` of each case, by name."""
    with ThreadPoolExecutor(4) as threads:
        pairs = threads.map(lambda case: submit_both(rig, case, server), cases.values())
    return dict(zip(cases, pairs, strict=True))


def settle(rig, jobs, timeout=240):
    """The ads by job id, once each job has left the queue or is held for good, and its log says so."""

    priorities = itertools.count()

    def queued():
        return {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in rig.pool.queue()}

    def busy():
        ads = queued()
        # A 23.9 schedd can overlook a job whose slot refused it, until some job's priority is written.
        for id in [id for id, ad in ads.items() if ad["JobStatus"] == IDLE and not ad.get("WantAWS")][:1]:
            rig.run(["condor_qedit", id, "JobPrio", str(next(priorities) % 2)], check=False)
        return [job.id for job in jobs if not _has_ended(job, ads.get(job.id))]

    def awaited():
        ids = busy()
        return f"these jobs to end: {ids}. Their ads: {[ad for id, ad in queued().items() if id in ids]}"

    wait_for(lambda: not busy(), awaited, timeout, interval=1)
    return queued() | {f"{ad['ClusterId']}.{ad['ProcId']}": ad for ad in rig.pool.history()}


def _has_ended(job, ad):
    if ad and (ad["JobStatus"] != HELD or ad.get("Managed") == "External"):
        return False
    names = [name for name, _ in events(job)]
    if ad:
        return names.count("JOB_HELD") >= ad.get("LastHold", 1)
    return "JOB_TERMINATED" in names or "JOB_ABORTED" in names


def files(directory, ignore=()):
    def describe(path):
        if path.is_symlink():
            return f"link to {path.readlink()}".replace(str(directory), "IWD")
        content = path.read_bytes().replace(bytes(directory), b"IWD") if path.is_file() else None
        return oct(path.stat().st_mode), content

    return {
        name: describe(path)
        for path in directory.rglob("*")
        if (name := str(path.relative_to(directory))) not in ("log", *ignore)
    }


def _read_log(job):
    text = job.read("log")
    if not text.startswith("{"):
        return job.events()
    # HTCondor 23.9 reads only the first event of a JSON log, even of one that it wrote.
    found = []
    for record in re.findall(r"(?ms)^\{.*?^\}\n", text):
        with tempfile.NamedTemporaryFile("w") as alone:
            print(record, file=alone, flush=True)
            found += htcondor2.JobEventLog(alone.name).events(stop_after=0)
    return found


def events(job):
    """A local job whose input fails is evicted without having run. On EC2 it may never have had a slot."""
    found = [event for event in _read_log(job) if event.type.name in EVENTS]
    ran = any(event.type.name == "EXECUTE" for event in found)
    return [
        (event.type.name, {name: event[name] for name in FIELDS if name in event})
        for event in found
        if ran or event.type.name != "JOB_EVICTED"
    ]


def outcome(case, jobs, ads):
    ignored = case.get("ignore", ())

    def attributes(ad):
        # A local ad may also show the signal that stopped the job.
        names = (*ATTRIBUTES, *case.get("attributes", ()), *(() if case.get("stopped") else EXIT))
        seen = {name: ad.get(name) for name in names if name not in ignored}
        if "reason" in case:
            seen["HoldReason"] = bool(re.search(case["reason"], ad.get("HoldReason", ""))) or ad
        return seen

    return {
        "files": files(jobs[0].directory, ignored),
        "ads": [attributes(ads[job.id]) for job in jobs],
        "events": [events(job) for job in jobs if "events" not in ignored],
    }
