"""The program that a rank starts, with the listening socket as its standard input.

It lets go of all that it has inherited from the job, before it imports anything slow.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys


def _detach() -> None:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.chdir("/")


def _main() -> None:
    _detach()
    # The standard library comes first, so that no file of the user's takes a module's place.
    sys.path[:] = [*sys.path[1:], *os.environ["_STEPSCOPE_PATH"].split(os.pathsep)]
    if os.environ["_STEPSCOPE_FINISH_THE_PATH"]:
        import site

        site.main()
    import json
    import socket

    listener = socket.socket(fileno=0)
    listener.listen(1024)  # Again, so that the kernel names this process to those that connect.
    try:
        from stepscope.monitor.server import Server

        server = Server(listener, sys.argv[1])
    except Exception as error:
        failure = {"type": "Failed", "why": f"{type(error).__name__}: {error}"}
        listener.settimeout(0.5)
        while True:
            listener.accept()[0].send(json.dumps(failure).encode())
    server.serve()


if __name__ == "__main__":
    try:
        _main()
    finally:
        # It waits for no thread, since one may be stuck on a folder. And a container's first
        # process may take our exit code for one of the job's.
        os._exit(0)
