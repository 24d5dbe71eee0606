"""Arms stepscope where its .pth file is not read. Put this folder on PYTHONPATH."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_SWITCHES = ("PROF_CONFIG_PATH", "MSMONITOR_USE_DAEMON", "KINETO_USE_DAEMON")


def _run(spec):
    from importlib.util import module_from_spec

    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _arm():
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    if find_spec("stepscope") is None:
        # Load the one package that this file came with, and none of that package's neighbours.
        homes = [os.path.join(_HERE, "..", "src"), os.path.join(_HERE, "..", "..", "..")]
        spec = PathFinder.find_spec("stepscope", [os.path.normpath(home) for home in homes])
        if spec is not None and spec.loader is not None:
            _run(spec)
    from stepscope.boot import arm

    arm()


def _run_shadowed():
    """Python runs only the first sitecustomize on its path, so we run the next one."""
    finder = sys.modules["_frozen_importlib_external"].PathFinder
    path = [os.path.abspath(entry) for entry in sys.path]
    later = path[path.index(_HERE) + 1 :] if _HERE in path else []
    spec = finder.find_spec("sitecustomize", [entry for entry in later if entry != _HERE])
    if spec is not None and spec.loader is not None:
        _run(spec)


if any(map(os.environ.get, _SWITCHES)):
    try:
        _arm()
    except Exception as error:
        print(f"stepscope: cannot start ({error}). The job runs unprofiled.", file=sys.stderr)
_run_shadowed()
