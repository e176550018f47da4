"""Does seeded file operations in the working directory, and prints the outcome of each.

Usage: python3 random_operations.py SEED COUNT. It uses only the standard library, as any account runs it.
"""

import errno
import hashlib
import os
import random
import stat
import sys

NAMES = ["a", "b", "c", "d", "caf\udce9"]
# Times that are set are below this, so they can be told from those that a write gives.
SET_TIMES = 10**18


def describe(path):
    found = os.lstat(path)
    time = found.st_mtime_ns if found.st_mtime_ns < SET_TIMES else "recent"
    size = None if stat.S_ISDIR(found.st_mode) else (found.st_size, found.st_nlink)
    return oct(found.st_mode), size, time


def existing():
    found = []
    for top, directories, files in os.walk("."):
        found += [os.path.join(top, name) for name in directories + files]
    return sorted(found)


class Operations:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.open_files = []

    def old(self):
        return self.random.choice(existing() or NAMES)

    def new(self):
        directories = [".", *(path for path in existing() if os.path.isdir(path))]
        return os.path.join(self.random.choice(directories), self.random.choice(NAMES))

    def any(self):
        return self.random.choice([self.old, self.new])()

    def data(self):
        return self.random.randbytes(self.random.choice([0, 1, 10, 5000, 70_000]))

    def write(self, path, flags, offset=None):
        fd = os.open(path, flags, self.random.choice([0o666, 0o600, 0o755, 0o444]))
        if offset is not None:
            os.lseek(fd, offset, os.SEEK_SET)
        os.write(fd, self.data())
        if self.random.random() < 0.2:
            self.open_files.append(fd)
        else:
            os.close(fd)

    def do_replace(self):
        self.write(self.any(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def do_create(self):
        self.write(self.new(), os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def do_append(self):
        self.write(self.any(), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def do_edit(self):
        self.write(self.old(), os.O_RDWR, self.random.choice([0, 3, 6000]))

    def do_write_later(self):
        if self.open_files:
            os.write(self.random.choice(self.open_files), self.data())

    def do_truncate(self):
        os.truncate(self.old(), self.random.choice([0, 2, 9000]))

    def do_read(self):
        with open(self.old(), "rb") as file:
            return hashlib.md5(file.read()).hexdigest()

    def do_stat(self):
        return describe(self.any())

    def do_mkdir(self):
        os.mkdir(self.new(), self.random.choice([0o777, 0o777, 0o700, 0o555]))

    def do_rmdir(self):
        os.rmdir(self.old())

    def do_unlink(self):
        os.unlink(self.old())

    def do_rename(self):
        os.rename(self.old(), self.any())

    do_rename_more = do_rename

    def do_link(self):
        os.link(self.old(), self.new(), follow_symlinks=False)

    def do_symlink(self):
        os.symlink(self.random.choice(NAMES), self.new())

    def do_chmod(self):
        path = self.old()
        modes = [0o755, 0o700, 0o555] if os.path.isdir(path) else [0o644, 0o600, 0o755, 0o444]
        os.chmod(path, self.random.choice(modes))

    def do_utime(self):
        os.utime(self.old(), ns=(0, self.random.randrange(SET_TIMES)))

    def run(self, count):
        names = [name for name in dir(self) if name.startswith("do_")]
        for _ in range(count):
            name = self.random.choice(names)
            try:
                print(name, getattr(self, name)())
            except OSError as error:
                print(name, errno.errorcode[error.errno], ascii(error.filename))


if __name__ == "__main__":
    Operations(sys.argv[1]).run(int(sys.argv[2]))
