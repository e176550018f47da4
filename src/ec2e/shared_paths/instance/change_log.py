"""What a job has done to the shared paths, in the order in which the submit host will repeat it.

A change to a name that the submit host has is logged as it happens. A file's content is logged once, at the
place of its last change, and so is a new file with all its names. A temporary file thus leaves no trace, and
a marker that the job wrote last appears last.
"""

import os
import stat
from collections.abc import Callable, Iterator

from ec2e.protocol.manifest import BLOCK_BYTES
from ec2e.protocol.shared_paths import (
    Content,
    How,
    MakeLink,
    MakeSymlink,
    PathChange,
    SetDirectory,
    WriteFile,
)
from ec2e.shared_paths.change_set import ChangeRecord
from ec2e.shared_paths.instance.nodes import Node


class ChangeLog:
    def __init__(self) -> None:
        self._entries: dict[object, PathChange | tuple[Node, list[bytes]]] = {}
        self._last: Node | None = None
        self._directories: dict[Node, None] = {}  # those whose mode or time is set when all else is done

    def __len__(self) -> int:
        """How many changes the submit host will be sent, not counting a new file's further names."""
        return len(self._entries) + len(self._directories)

    def add(self, change: PathChange) -> None:
        self._entries[object()], self._last = change, None

    def note(self, node: Node, renamed: bool = False) -> None:
        """Notes that the node has changed, which moves a file's entry to the end of the log.

        A file that has no name left in the view keeps its entry, since the submit host may have other links
        to it.
        """
        if node.is_directory:
            self._directories[node] = None
        elif node.names and (renamed or node is not self._last):
            self._entries.pop(node, None)
            self._entries[node], self._last = (node, node.paths), node

    def drop(self, node: Node) -> None:
        self._entries.pop(node, None)
        self._directories.pop(node, None)
        self._last = None

    def whole_files(self) -> list[Node]:
        """Gives the files of which the job wrote every byte."""
        nodes = (entry[0] for entry in self._entries.values() if isinstance(entry, tuple))
        return [node for node in nodes if stat.S_ISREG(node.mode) and node.size and not node.kept]

    def records(self, local_path: Callable[[Node], str]) -> Iterator[ChangeRecord]:
        for entry in list(self._entries.values()):
            if isinstance(entry, tuple):
                yield from _of_file(*entry, local_path(entry[0]))
            else:
                yield entry
        # Deepest first, since a mode may shut the way to what is below.
        for node in sorted(self._directories, key=lambda node: node.path, reverse=True):
            mode = stat.S_IMODE(node.mode) if node.mode_is_set else None
            yield SetDirectory(node.path, mode, node.modified_ns if node.time_is_set else None)


def _of_file(node: Node, paths: list[bytes], local: str) -> Iterator[ChangeRecord]:
    first, *others = paths
    if stat.S_ISLNK(node.mode) and not node.is_at_home:
        yield MakeSymlink(first, node.target, node.modified_ns)
    elif stat.S_ISREG(node.mode):
        # Appended bytes get the time at which they land, as the file may hold later ones.
        dated = node.time_is_set or node.how not in (How.UNTOUCHED, How.APPENDED)
        modified = node.modified_ns if dated else None
        yield WriteFile(first, node.how, stat.S_IMODE(node.mode), node.mode_is_set, modified, node.base)
        if node.size > node.kept:
            with open(local, "rb", buffering=0) as file:
                while block := os.read(file.fileno(), BLOCK_BYTES):
                    yield Content(block)
    else:
        return  # a FIFO or a socket means nothing on another machine
    if not node.is_at_home:
        yield from (MakeLink(path, first) for path in others)
