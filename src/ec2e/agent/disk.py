"""Which jobs must stop for the disk that they use. No I/O."""

from collections.abc import Iterator, Mapping

from ec2e.agent.actions import DiskSurvey
from ec2e.agent.attempt import TakenAttempt
from ec2e.protocol.failures import Cause, Failure


def offenders(
    attempts: Mapping[str, TakenAttempt], survey: DiskSurvey, capacity_mb: int
) -> Iterator[tuple[TakenAttempt, Failure]]:
    """Gives the jobs to stop, the worst first.

    A job with no request_disk may use more than its share until the disk runs short.
    """
    room_mb = min(capacity_mb, survey.size_mb)
    used_mb = {id: used for id, used in survey.used_mb.items() if id in attempts}
    lacking_mb = sum(used_mb.values()) - capacity_mb
    with_images = {id: used + survey.image_mb.get(id, 0) for id, used in used_mb.items()}
    # A disk that is mostly filled by something other than jobs is no job's fault.
    if survey.short_mb and 2 * sum(with_images.values()) > room_mb:
        used_mb, lacking_mb = with_images, max(lacking_mb, survey.short_mb)

    def excess_mb(id: str) -> int:
        share = attempts[id].need.disk_mb
        # The file system may be smaller than EC2E_SCRATCH_MB says, and then no share can be relied on.
        return used_mb[id] - (share if share <= room_mb else room_mb // 2)

    for id in list(used_mb):
        attempt = attempts[id]
        if not attempt.stopped and not attempt.cleaning:
            # As on a local slot, what it writes to the shared paths does not count against its request.
            if not (failure := attempt.disk_failure(survey.used_mb[id] - survey.shared_mb.get(id, 0))):
                continue
            yield attempt, failure
        lacking_mb -= used_mb.pop(id)  # its files are about to be deleted
    for id in sorted(used_mb, key=excess_mb, reverse=True):
        if lacking_mb > 0 and excess_mb(id) > 0:
            what = "it and its container image" if used_mb[id] > survey.used_mb[id] else "it"
            detail = f"{what} used {used_mb[id]} MB, and the instance ran out of its {room_mb} MB"
            yield attempts[id], Failure(Cause.DISK, detail)
            lacking_mb -= used_mb[id]
