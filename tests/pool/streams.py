from tests.pool.rig import wait_for


def streamed(job, words="\n", name="out"):
    """The job's streamed output, once it has these words."""
    path = job.directory / name
    wait_for(lambda: path.exists() and words in path.read_text(), f"{job.id} to write {words!r}")
    return path.read_text()
