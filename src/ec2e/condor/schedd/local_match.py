"""The process behind `questions.match_locally`. It reads job ids, and prints those that free slots take."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import htcondor2

from ec2e.condor.expressions import Ad
from ec2e.condor.schedd.connection import among, id_of, local_schedd
from ec2e.protocol.work import JobId

_FREE = 'State == "Unclaimed" && Cpus > 0 && Offline =!= true'
_REQUESTS = {"Cpus": "RequestCpus", "Memory": "RequestMemory", "Disk": "RequestDisk", "GPUs": "RequestGPUs"}


def matching(jobs: Sequence[tuple[JobId, Any]], slots: list[Any]) -> Iterator[JobId]:
    """Gives each job the first slot that accepts it. The slots' ads are used up on the way."""
    unmatched = set()
    for job_id, job in jobs:
        if not slots:
            return
        ad = Ad(job)
        # As the negotiator does, it takes one miss for the answer to all jobs that are alike.
        kind = (job["ClusterId"], *map(ad.source, ("Requirements", *_REQUESTS.values())))
        if kind in unmatched:
            continue
        index = next((index for index, slot in enumerate(slots) if job.symmetricMatch(slot)), None)
        if index is None:
            unmatched.add(kind)
            continue
        yield job_id
        if not _has_room_after(slots[index], ad):
            del slots[index]


def _has_room_after(slot: Any, job: Ad) -> bool:
    """Takes the job's requests out of a partitionable slot."""
    ad = Ad(slot)
    if not ad.flag("PartitionableSlot"):
        return False
    for resource, request in _REQUESTS.items():
        slot[resource] = ad.integer(resource) - max(job.integer(request), resource == "Cpus")
    return bool(slot["Cpus"] > 0)


def main() -> None:
    asked = sys.stdin.read().split()
    if slots := htcondor2.Collector().query(htcondor2.AdType.Startd, _FREE):
        # A job that has started, or has its match, no longer needs one of the slots that are free.
        ads = {id_of(ad): ad for ad in local_schedd().query(f"{among(asked)} && JobStatus == 1")}
        print(*matching([(job, ads[job]) for job in asked if job in ads], slots))


if __name__ == "__main__":
    main()
