"""Keeps the parts of an upload on disk. moto holds them all in memory, and two more copies at the end."""

import os
import re
import tempfile
import threading
from typing import IO

from moto.s3.models import FakeKey

_PART_NUMBER = re.compile(rb"<PartNumber>(\d+)</PartNumber>")


class PartsOnDisk:
    """moto still has each part's size and ETag, so it judges the upload as it would have."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[int, tuple[int, int]] = {}  # by number: offset and size
        self._lock = threading.Lock()

    def take(self, number: int, part: FakeKey) -> None:
        with self._lock:
            self._places[number] = self._file.tell(), part.size
            self._file.write(part.value)
            self._file.flush()
        _swap(part, tempfile.SpooledTemporaryFile())  # noqa: SIM115

    def assemble(self, completion: bytes) -> IO[bytes]:
        """The parts that the body of a CompleteMultipartUpload lists."""
        whole = tempfile.TemporaryFile()  # noqa: SIM115
        for number in _PART_NUMBER.findall(completion):
            offset, size = self._places.get(int(number), (0, 0))
            whole.write(os.pread(self._file.fileno(), size, offset))
        return whole

    def close(self) -> None:
        self._file.close()


def fill(key: FakeKey, whole: IO[bytes]) -> None:
    """Gives its content to an object that moto has assembled from the emptied parts."""
    key.contentsize, key.checksum_value = whole.tell(), None
    _swap(key, whole)


def _swap(key: FakeKey, content: IO[bytes]) -> None:
    with key.lock:
        key._value_buffer.close()
        key._value_buffer = content
