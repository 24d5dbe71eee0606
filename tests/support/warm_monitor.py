"""Starts monitors as forks of a process that has imported their code, which saves each a second.

The fork runs the real `launch.py`. A job uses this only while $WARM_MONITOR names the socket.
"""

import gc
import json
import os
import runpy
import select
import socket
import sys
from types import SimpleNamespace

# A test that plants a fault in the monitor gives the job another.
_PYTHON = sys.executable


def use_in(module):
    """In a job, with its `monitor_start`."""
    cold = module.start_python

    def start_python(arguments, environ, *, stdin, output):
        if sys.executable != _PYTHON:
            return cold(arguments, environ, stdin=stdin, output=output)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
            client.connect(os.environ["WARM_MONITOR"])
            socket.send_fds(client, [json.dumps([arguments[1:], environ]).encode()], [stdin])
        return SimpleNamespace(has_ended=lambda: True)

    module.start_python = start_python


def serve(requests):
    """Until its standard input is closed."""
    while requests in select.select([requests, 0], [], [])[0]:
        text, (listener,), _, _ = socket.recv_fds(requests, 1 << 17, 1)
        if child := os.fork():
            os.close(listener)
            os.waitpid(child, 0)
            continue
        if os.fork():
            os._exit(0)
        os.setsid()
        requests.detach()
        os.dup2(listener, 0)
        sys.argv, environ = json.loads(text)
        os.environ.clear()
        os.environ.update(environ)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    import stepscope.monitor.server  # noqa: F401

    gc.freeze()
    serve(socket.socket(fileno=int(sys.argv[1])))
