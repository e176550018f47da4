"""The container images that the instance has pulled, kept within a bound."""

import contextlib
import hashlib
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from ec2e.agent import disk_usage
from ec2e.protocol.failures import Cause, Fault, fault
from ec2e.protocol.ports import Cancelled, Progress


class ImageCache:
    """Of the images that no job is using, the least recently used goes first.

    The last one used stays even if it is over the bound, since the cluster's next job will want it.
    `pull` is given a URL and an empty directory to work in, and returns the file that it made there.
    """

    def __init__(self, directory: Path, capacity: int, pull: Callable[[str, Path], Path]) -> None:
        self._directory, self._capacity, self._pull = directory, capacity, pull
        self._pulls: dict[str, Future[int]] = {}  # by URL, in the order of use; each gives its image's size
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()

    def acquire(self, url: str, progress: Progress) -> str:
        """Gives the image's path. Call `release` afterwards, even if this fails.

        Jobs share one pull, which goes on if one of them is cancelled. A failed pull is not kept.
        """
        with self._lock:
            self._users[url] += 1
            pull = self._pulls.pop(url, None)
            if pull is None or (pull.done() and pull.exception()):
                pull = Future()
                threading.Thread(target=self._pull_into, args=(url, pull), name="pull", daemon=True).start()
            self._pulls[url] = pull
        while not wait([pull], timeout=0.2).done:
            if progress.cancelled.is_set():
                raise Cancelled
        pull.result()
        self._evict(self._capacity, spare_last=True)
        return str(self._path(url))

    def release(self, url: str) -> None:
        with self._lock:
            self._users -= Counter([url])
        self._evict(self._capacity, spare_last=True)

    def empty(self) -> None:
        """Deletes every image that no job is using."""
        self._evict(0, spare_last=False)

    def megabytes(self, url: str) -> int:
        """What the image takes of the disk, also while it is being pulled."""
        return disk_usage.kilobytes([str(self._path(url)), str(self._work_directory(url))]) // 1024

    def _evict(self, capacity: int, spare_last: bool) -> None:
        with self._lock:
            sizes = {url: p.result() for url, p in self._pulls.items() if p.done() and not p.exception()}
            for url in list(sizes)[: -1 if spare_last else None]:
                if sum(sizes.values()) > capacity and url not in self._users:
                    self._path(url).unlink(missing_ok=True)
                    del sizes[url], self._pulls[url]

    def _path(self, url: str) -> Path:
        return self._directory / f"{hashlib.sha256(url.encode()).hexdigest()}.sif"

    def _work_directory(self, url: str) -> Path:
        return self._path(url).with_suffix(".pull")

    def _pull_into(self, url: str, pull: "Future[int]") -> None:
        work, image = self._work_directory(url), self._path(url)
        try:
            with contextlib.ExitStack() as stack:
                work.mkdir(0o700)
                stack.callback(shutil.rmtree, work)
                self._pull(url, work).rename(image)
            image.chmod(0o444)
            pull.set_result(image.stat().st_size)
        except Fault as error:
            pull.set_exception(error)
        except OSError as error:
            pull.set_exception(fault(Cause.CONTAINER, f"{url}: {error}", error.errno or 0))
