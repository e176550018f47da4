"""A FUSE mount whose server never answers, as a stand-in for a file server that has gone away."""

import contextlib
import ctypes
import os
import select
import struct
import threading

_libc = ctypes.CDLL(None, use_errno=True)
_DETACH = 2
_INIT = 26


@contextlib.contextmanager
def hung_mount(path, killable=True):
    """Makes the directory. Leaving the block fails the calls that hang there, and unmounts it. It needs root.

    A process can be killed while its request is unread. After the server has read it, it cannot.
    """
    path.mkdir(exist_ok=True)
    fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    if _libc.mount(b"hung", bytes(path), b"fuse", 0, options):
        raise OSError(ctypes.get_errno(), f"cannot mount {path}")
    over = threading.Event()
    server = threading.Thread(target=over.wait if killable else lambda: _swallow_requests(fd, over))
    server.start()
    try:
        yield path
    finally:
        over.set()
        server.join()
        os.close(fd)
        _libc.umount2(bytes(path), _DETACH)


def _swallow_requests(fd, over):
    while not over.is_set():
        select.select([fd], [], [], 0.05)
        with contextlib.suppress(BlockingIOError):
            _, operation, number = struct.unpack_from("<IIQ", os.read(fd, 1 << 21))
            if operation == _INIT:
                parallel_lookups = 1 << 18
                body = struct.pack("<IIIIHHI40x", 7, 31, 0, parallel_lookups, 0, 0, 4096)
                os.write(fd, struct.pack("<IiQ", 16 + len(body), 0, number) + body)
