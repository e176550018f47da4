"""Keeps a site's boot script from changing this machine. Both steps run as root, in an instance's namespaces.

`copy DIRECTORY COMMAND...` gives the whole instance a root file system whose changes stay in memory.
`confine INSTANCE COMMAND...` then runs the script where nothing else can be changed.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

# Enough to own and change files, and to start something as another user.
_CAPABILITIES = "-all,+chown,+dac_override,+fowner,+fsetid,+setuid,+setgid,+kill"
_DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}  # their minor numbers


def _mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def _mounts() -> dict[Path, str]:
    """The directory of its file system that each mount shows, by where it is. The topmost counts."""
    lines = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    unescape = re.compile(r"\\([0-7]{3})")
    return {Path(unescape.sub(lambda octal: chr(int(octal[1], 8)), fields[4])): fields[3] for fields in lines}


def copy(directory: Path) -> None:
    others = set(_mounts()) - {Path("/")}
    directory.mkdir()
    _mount("-t", "tmpfs", "changes", directory)
    upper, work, root = (directory / name for name in ("upper", "work", "root"))
    for each in (upper, work, root):
        each.mkdir(0o755)
    _mount("-t", "overlay", "copy", "-o", f"lowerdir=/,upperdir={upper},workdir={work}", root)
    _mount("--make-unbindable", directory)  # or the copy would come to hold itself
    for path in others:
        if others.isdisjoint(path.parents):
            _mount("--rbind", path, root / path.relative_to("/"))
    os.chdir(root)
    subprocess.run(["pivot_root", ".", "."], check=True)
    subprocess.run(["umount", "--no-mtab", "--lazy", "."], check=True)
    os.chdir("/")


def confine(instance: str) -> None:
    """The caller has made the mount, network and host-name namespaces the script's own."""
    # A mount that is read-only still lets a device be written, or a daemon's socket be called.
    for covered in ("/dev", "/run"):
        _mount("-t", "tmpfs", "-o", "mode=755", "private", covered)
    for name, minor in _DEVICES.items():
        os.mknod(f"/dev/{name}", 0o020000, os.makedev(1, minor))
        os.chmod(f"/dev/{name}", 0o666)
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    for path, source in _mounts().items():
        own = path == Path("/") or path.parts[1] in ("dev", "run") or instance in Path(source).parts
        if not own and _is_reachable(path):
            _mount("-o", "remount,bind,ro,nodev", path)


def _is_reachable(path: Path) -> bool:
    """A mount that another has covered is still listed."""
    return _mount_id(path) not in ("", _mount_id(path.parent))


def _mount_id(path: Path) -> str:
    try:
        opened = os.open(path, os.O_PATH)
    except OSError:
        return ""
    try:
        return Path(f"/proc/self/fdinfo/{opened}").read_text().partition("mnt_id:")[2].split()[0]
    finally:
        os.close(opened)


def main(step: str, argument: str, *command: str) -> None:
    if step == "copy":
        copy(Path(argument))
    else:
        confine(argument)
        command = (
            "setpriv",
            f"--bounding-set={_CAPABILITIES}",
            "--inh-caps=-all",
            "--no-new-privs",
            *command,
        )
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
