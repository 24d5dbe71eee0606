"""Loads our code into the job without Python's import system.

That system searches the job's `sys.path`, where a user's `profile.py` comes before Python's. What
it loads, the job's own imports then get, so that user would no longer get their file either. And it
holds locks, which the job's other threads wait for, and which a fork leaves locked for ever.

So a module that is loaded here has an `__import__` of ours. It shares the standard modules that the
job has loaded. Any other it reads from Python's own folders, as a copy that the job never sees.
"""

import _thread
import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from types import ModuleType
    from typing import Any

# A copy is in `sys.modules` under this prefix, since enum and dataclasses look a module up there.
_COPY = "stepscope._stdlib."
_bootstrap = sys.modules["_frozen_importlib"]
_PathFinder = sys.modules["_frozen_importlib_external"].PathFinder
_python_import, _getpid, _RLock = builtins.__import__, os.getpid, _thread.RLock
STANDARD_PATH = [
    os.path.dirname(os.__file__),
    *(entry for entry in sys.path if entry.endswith("/lib-dynload")),
]
# These are never copies. The job and we must see one state in the first row. Python's C code looks
# for those of the second under their own names, and the rest is what they are built from.
_COMMON = {
    *("cProfile", "faulthandler", "threading", "warnings"),
    *("ctypes", "json", "re", "typing"),
    *("collections", "contextlib", "copyreg", "enum", "functools", "keyword", "operator"),
    *("reprlib", "sre_compile", "sre_constants", "sre_parse", "struct", "types"),
    *("_collections", "_ctypes", "_functools", "_json", "_lsprof", "_operator", "_sre", "_struct"),
}

# By their real names.
_copies: "dict[str, ModuleType]" = {}
_loading: dict[str, str] = {}
# Only the process that made a lock waits for it.
_locks = {_getpid(): _RLock()}


def load(name: str) -> "Any":
    """Gives a module of ours or of the standard library, as `importlib.import_module` would."""
    if (lock := _locks.get(_getpid())) is None:
        lock = _locks.setdefault(_getpid(), _RLock())
        for unfinished in list(_loading):  # Another thread was loading these at the fork.
            _forget(unfinished)
    with lock:
        return _module(name)


def _of_the_job(name: str) -> "Any":
    """Gives that standard module if the job has loaded it, and None for a file of its name."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    origin = getattr(spec, "origin", None) or ""
    is_standard = origin in ("built-in", "frozen") or (
        origin.startswith(tuple(STANDARD_PATH)) and "-packages/" not in origin
    )
    return sys.modules[name] if is_standard and not getattr(spec, "_initializing", False) else None


def _import(
    name: str,
    globals: "Mapping[str, Any] | None" = None,
    locals: object = None,
    fromlist: "Sequence[str] | None" = (),
    level: int = 0,
) -> "Any":
    importer = globals or {}
    if level:
        package = importer["__package__"].removeprefix(_COPY).rsplit(".", level - 1)[0]
        name = f"{package}.{name}".rstrip(".")
    top = name.partition(".")[0]
    if top != "stepscope" and top not in sys.stdlib_module_names:
        if top == "org":  # The standard library's test for Jython.
            raise ModuleNotFoundError(name)
        return _python_import(name, None, None, fromlist or ())  # The job has loaded its torch.
    module = load(name)
    for child in fromlist or ():
        if "__path__" in vars(module) and child != "*" and not hasattr(module, child):
            load(f"{name}.{child}")
    return load(name if fromlist else top)


_BUILTINS = vars(builtins) | {"__import__": _import}


def _module(name: str) -> "ModuleType":
    parent, _, child = name.rpartition(".")
    is_ours = name.partition(".")[0] == "stepscope"
    path = getattr(_module(parent), "__path__", ()) if parent else STANDARD_PATH
    found = sys.modules.get(name) if is_ours else _copies.get(name) or _of_the_job(name)
    module: ModuleType = found or _read(name, path)
    if parent and (found is None or not is_ours) and not hasattr(_module(parent), child):
        if name in _copies and name not in sys.modules and parent not in _copies:
            # The job's own package must not gain a module that the job has not loaded.
            package, _copies[parent] = _module(parent), type(sys)(parent)
            vars(_copies[parent]).update(vars(package))
        setattr(_module(parent), child, module)
    return module


def _find(name: str, path: "Sequence[str]") -> "Any":
    spec = _bootstrap.BuiltinImporter.find_spec(name) or _PathFinder.find_spec(name, path)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return spec


def _read(name: str, path: "Sequence[str]") -> "Any":
    spec = _find(name, path)
    if spec.origin == "built-in" or spec.origin.endswith(".so"):
        module = _copies[name] = _instance(spec)
        if name in _COMMON:
            sys.modules.setdefault(name, module)
        return module
    code, top = spec.loader.get_code(name), name.partition(".")[0]
    if top != "stepscope" and (top not in _COMMON or name in sys.modules):
        spec.name = _COPY + name
    module = _bootstrap.module_from_spec(spec)
    module.__builtins__ = _BUILTINS
    _loading[name] = spec.name
    try:
        sys.modules[spec.name] = module
        if top != "stepscope":
            _copies[name] = module
        exec(code, vars(module))
    except BaseException:
        _forget(name)
        raise
    del _loading[name]
    if top != "stepscope":  # It may have put another module in its own place.
        module = _copies[name] = sys.modules[spec.name]
    return module


def second_instance(name: str) -> "Any":
    """Gives a module that is written in C as Python made it, whatever the job has patched."""
    return _instance(_find(name, STANDARD_PATH))


def _instance(spec: "Any") -> "Any":
    was_loaded = spec.name in sys.modules
    module = _bootstrap.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not was_loaded and sys.modules.get(spec.name) is module:  # Python enters some by itself.
        del sys.modules[spec.name]
    return module


def _forget(name: str) -> None:
    _copies.pop(name, None)
    sys.modules.pop(_loading.pop(name), None)
