"""What Python will ask for next. An import reads hundreds of files, and learns each name from the last file.

These are guesses: a wrong one costs bytes or a round trip, and never changes what a job sees.
"""

import os
import re
from collections.abc import Mapping

from ec2e.protocol.shared_paths import DirectoryFacts, FileFacts

MOST_NAMES = 8000
_MOST_BYTES = 128 * 2**20  # of one package. Its largest files are left to come piece by piece.

_MODULE_IN_PACKAGE = re.compile(rb"(.*/(?:site|dist)-packages/[^/]+)/.*\.(?:py|pyc|so)", re.S)
_CODE = re.compile(rb"\.(py|pyc|so(\.[\d.]+)?)\Z")
_COMPILED = re.compile(rb"(.*)/__pycache__/([^/.]+)\.[^/]*pyc", re.S)
_LISTED_AT_START = re.compile(rb"/(bin|lib(/python[^/]*(/site-packages)?)?)")


def is_environment(directory: DirectoryFacts) -> bool:
    return any(directory.names.get(marker) for marker in (b"pyvenv.cfg", b"conda-meta"))


def is_listed_at_start(environment: bytes, path: bytes) -> bool:
    return _LISTED_AT_START.fullmatch(path.removeprefix(environment)) is not None


def is_read_at_start(path: bytes) -> bool:
    return path.endswith((b"/pyvenv.cfg", b".pth"))


def package_of(path: bytes) -> bytes | None:
    """The directory of the installed package, if this is the path of one of its modules."""
    found = _MODULE_IN_PACKAGE.fullmatch(path)
    return found[1] if found else None


def names_of(package: bytes) -> tuple[bytes, bytes]:
    """Gives the package's name, and that of the directory beside it where a wheel puts its libraries."""
    name = os.path.basename(package)
    return name, name + b".libs"


def is_part_of(package: bytes, path: bytes) -> bool:
    top, *below = path.removeprefix(os.path.dirname(package) + b"/").split(b"/")
    return top in names_of(package) and b"tests" not in below


def code_among(files: Mapping[bytes, FileFacts]) -> dict[bytes, FileFacts]:
    """Chooses the modules and libraries to send, smallest first.

    The source of a compiled module is left out, since Python does not read it.
    """
    sources = {b"%b/%b.py" % found.groups() for found in map(_COMPILED.fullmatch, files) if found}
    code = (path for path in files if _CODE.search(path) and path not in sources)
    chosen, room = {}, _MOST_BYTES
    for path in sorted(code, key=lambda path: files[path].stamp.size):
        if (room := room - files[path].stamp.size) < 0:
            break
        chosen[path] = files[path]
    return chosen
