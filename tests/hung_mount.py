"""A FUSE mount whose server never answers, as a stand-in for a file server that has gone away."""

import contextlib
import functools
import os
import select
import struct
import subprocess
import threading

_INIT = 26


@contextlib.contextmanager
def hung_mount(path, killable=True, enter=()):
    """Makes the directory. Leaving the block fails the calls that hang there, and unmounts it. It needs root.

    A process can be killed while its request is unread. After the server has read it, it cannot.
    It gives a function that uncovers the directory, and leaves those calls hanging.
    `enter` is the command that enters the mount namespace in which it is wanted.
    """
    path.mkdir(exist_ok=True)
    fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = "fd=0,rootmode=40000,user_id=0,group_id=0,allow_other"
    subprocess.run([*enter, "mount", "-cit", "fuse", "-o", options, "hung", path], stdin=fd, check=True)
    over = threading.Event()
    server = threading.Thread(target=over.wait if killable else lambda: _swallow_requests(fd, over))
    server.start()
    unmount = functools.cache(lambda: subprocess.run([*enter, "umount", "-cil", path], check=True))
    try:
        yield unmount
    finally:
        over.set()
        server.join()
        os.close(fd)
        unmount()


def _swallow_requests(fd, over):
    while not over.is_set():
        select.select([fd], [], [], 0.05)
        with contextlib.suppress(BlockingIOError):
            _, operation, number = struct.unpack_from("<IIQ", os.read(fd, 1 << 21))
            if operation == _INIT:
                parallel_lookups = 1 << 18
                body = struct.pack("<IIIIHHI40x", 7, 31, 0, parallel_lookups, 0, 0, 4096)
                os.write(fd, struct.pack("<IiQ", 16 + len(body), 0, number) + body)
