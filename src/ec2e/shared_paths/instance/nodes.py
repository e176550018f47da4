"""The files and directories that an attempt has met or made."""

import os
import stat
from dataclasses import dataclass, field

from ec2e.protocol.shared_paths import FileFacts, How


@dataclass(eq=False, slots=True)
class Node:
    number: int  # its inode, as the job sees it
    mode: int
    modified_ns: int
    changed_ns: int
    size: int = 0
    links: int = 1
    target: bytes = b""  # of a symbolic link
    names: list[tuple["Node", bytes]] = field(default_factory=list)  # each with its directory

    # Where the submit host has it, and how it was there. A node that the job made has neither.
    origin: bytes = b""
    facts: FileFacts | None = None

    # A file's content is `kept` bytes of the submit host's version, and then the bytes of its local file.
    kept: int = 0
    pinned: bool = False  # the job has begun to read that version, so it must never see another
    how: How = How.UNTOUCHED
    base: str | None = None  # the digest of what was EDITED
    handles: int = 0
    mode_is_set: bool = False
    time_is_set: bool = False

    # A directory's names. None is one that is known not to exist.
    children: dict[bytes, "Node | None"] = field(default_factory=dict)
    untouched: dict[bytes, FileFacts] = field(default_factory=dict)  # these have no Node yet
    complete: bool = False  # it has no other names
    shadowed: set[bytes] = field(default_factory=set)  # the submit host still has another file of this name

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_at_home(self) -> bool:
        """Says whether the submit host will already have it when it applies the next change in the log.

        A new directory is logged at once, but a new file only at its last change.
        """
        return self.facts is not None or self.is_directory

    @property
    def paths(self) -> list[bytes]:
        return [os.path.join(directory.path, name) for directory, name in self.names]

    @property
    def path(self) -> bytes:
        """Its path by its first name. A shared path itself has no name in any directory, only an origin."""
        names, node = [], self
        while node.names:
            node, name = node.names[0]
            names.append(name)
        return b"/".join([node.origin, *reversed(names)])

    def take(self, facts: FileFacts) -> None:
        """Becomes this version of the submit host's file, with any bytes that the job has appended."""
        if not self.mode_is_set:
            self.mode = facts.mode
        if self.how is How.UNTOUCHED and not self.time_is_set:
            self.modified_ns, self.changed_ns = facts.stamp.modified_ns, facts.stamp.changed_ns
        self.size += facts.stamp.size - self.kept
        self.facts, self.kept, self.target = facts, facts.stamp.size, facts.target
