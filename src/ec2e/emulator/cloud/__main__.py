"""The cloud's process. Its standard input is a connection on which the emulator calls `Controls`."""

import contextlib
import gc
import resource
from multiprocessing.connection import Connection

from ec2e.emulator.cloud.http import Server


def main() -> None:
    connection = Connection(0)
    server = Server()
    # The address goes first, so that the pool can start while moto loads.
    connection.send(server.url)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16384), most_files))
    # moto loads 200 MB of tables that are never freed: collecting them only costs time.
    gc.disable()
    from ec2e.emulator.cloud.controls import Controls

    controls = Controls(server, *connection.recv())
    gc.freeze()
    gc.enable()
    with contextlib.suppress(EOFError):
        while True:
            name, arguments, options = connection.recv()
            try:
                answer = getattr(controls, name)(*arguments, **options)
            except Exception as error:
                answer = error
            connection.send(answer)


main()
