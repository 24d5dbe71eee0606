"""Follows the real references from the job's variables, and runs none of the job's code.

The garbage collector's own list would be quicker, but holds tuples that other threads are still
filling, and a second reference to one of those makes that thread fail.
"""

import gc
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from stepscope.base.signal_errors import ignoring

_MOST_OBJECTS, _DEEPEST, _WIDEST, _LAST_FEW, _MOST_FILES = 20_000, 10, 200, 3, 200
_CONTAINERS = (list, dict, set, deque, tuple)
PLAIN = {int, float, bool, str, bytes, type(None)}
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib(64)?/python[\d.]+t?/|^<(?!ipython-input)")
# An editable install lies outside of those folders.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")
# Another thread may change what we read, and a tensor may have no storage.
UNREADABLE = RuntimeError, TypeError, ValueError, NotImplementedError


class Variable(NamedTuple):
    name: str
    file: str
    # None for a module's own.
    function: CodeType | None = None
    # Of a module's own: all files in which this name means this object.
    files: tuple[str, ...] = ()

    @property
    def is_users(self) -> bool:
        return is_users(self.file)


class Reference(NamedTuple):
    value: Any
    variable: Variable
    # As one would write it, such as `history["loss"]`.
    path: str
    # The variable, the attributes and the keys that lead to it.
    names: tuple[str, ...]
    # Of the class whose attribute it last was.
    class_file: str | None = None
    # The type of native code's object that it lies in, such as "itertools.cycle".
    through: str = ""


def is_users(file: str) -> bool:
    return not (_INSTALLED.search(file) or file.startswith(_OURS))


def reachable(frames: Iterable[FrameType] | None = None) -> Iterator[Reference]:
    """Gives each object once, by the shortest way from a variable of the user's if it has one."""
    seen: set[int] = set()
    roots = [Reference(value, v, v.name, (v.name,)) for v, value in _roots(frames)]
    for of_the_user in (True, False):
        waiting = deque(each for each in roots if each.variable.is_users is of_the_user)
        while waiting and len(seen) < _MOST_OBJECTS:
            each = waiting.popleft()
            if type(each.value) in PLAIN or id(each.value) in seen:
                continue
            seen.add(id(each.value))
            yield each
            with ignoring(*UNREADABLE):
                waiting += _below(each) if len(each.names) < _DEEPEST else ()


def _below(outer: Reference) -> Iterator[Reference]:
    kind, class_file = type(outer.value), _file_of_its_class(outer.value) or outer.class_file
    for step, name, value in parts(outer.value):
        through = "" if step else f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
        names = *outer.names, name
        yield Reference(value, outer.variable, outer.path + step, names, class_file, through)


def _roots(frames: Iterable[FrameType] | None) -> Iterator[tuple[Variable, Any]]:
    namespaces = []
    for frame in frames or (frame for frame, _ in walk_stack(sys._getframe())):
        code = frame.f_code
        if str(frame.f_globals.get("__name__")).startswith("stepscope."):
            continue
        if code.co_name == "<module>":
            namespaces.append((code.co_filename, frame.f_globals))
        else:
            yield from ((Variable(n, code.co_filename, code), v) for n, v in variables_of(frame))
    yield from _globals([*namespaces, *((file, vars(module)) for file, module in user_modules())])


def _globals(namespaces: list[tuple[str, dict[str, Any]]]) -> Iterator[tuple[Variable, Any]]:
    """A notebook's cells share one namespace, and an import puts one object into several."""
    found: dict[tuple[str, int], tuple[Any, list[str]]] = {}
    for file, names in namespaces:
        items = [(str(name), value) for name, value in list(names.items())]
        functions = (v for _, v in items if type(v) is FunctionType and v.__globals__ is names)
        files = [file, *{function.__code__.co_filename for function in functions}]
        for name, value in items:
            if type(value) not in PLAIN and not name.startswith("__"):
                found.setdefault((name, id(value)), (value, []))[1].extend(files)
    for (name, _), (value, files) in found.items():
        yield Variable(name, files[0], None, tuple(dict.fromkeys(files))), value


def variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    """Before Python 3.13, to read them fills a dictionary, which would keep them alive."""
    shared = {"locals", "vars", "exec", "eval"}.intersection(frame.f_code.co_names)
    if shared or frame.f_trace or not frame.f_code.co_flags & 1:  # CO_OPTIMIZED: a function.
        return []
    variables = list((copy := frame.f_locals).items())
    if type(copy) is dict and sys.gettrace() is None and sys.getprofile() is None:
        copy.clear()
    return variables


def user_modules() -> list[tuple[str, ModuleType]]:
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    files = [(vars(module).get("__file__"), module) for module in modules]
    return [(f, m) for f, m in files if type(f) is str and is_users(f)][:_MOST_FILES]


def _file_of_its_class(value: Any) -> str | None:
    """An object's attributes are mostly filled by its own methods, also in an installed package."""
    name = str(_namespace(type(value)).get("__module__", ""))
    module, package = sys.modules.get(name), name.partition(".")[0]
    if type(module) is not ModuleType or package in ("torch", *sys.stdlib_module_names):
        return None
    return vars(module).get("__file__")


def _namespace(kind: type) -> Any:
    """`vars` would call a metaclass's own `__getattribute__`."""
    return type.__getattribute__(kind, "__dict__")


def container_type(value: Any) -> Any:
    return next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)


def parts(value: Any) -> Iterator[tuple[str, str, Any]]:
    """Gives how each is written, its name, and itself. What native code holds has neither."""
    kind, torch = container_type(value), sys.modules["torch"]
    if kind is dict and dict.__len__(value) <= _WIDEST:
        keys = [(key, each) for key, each in dict.items(value) if type(key) in (str, int)]
        yield from ((f"[{key!r}]", key if type(key) is str else "", each) for key, each in keys)
    elif kind in (list, tuple) and kind.__len__(value) <= _WIDEST // 10:
        yield from ((f"[{n}]", "", each) for n, each in enumerate(list(kind.__iter__(value))))
    elif type(value) is FunctionType:
        yield from ((f".{name}", name, each) for name, each in _kept_by(value))
    elif type(value) is GeneratorType:
        frame = None if value.gi_running else value.gi_frame
        yield from (
            (f".{name}", name, each) for name, each in (variables_of(frame) if frame else ())
        )
    elif issubclass(type(value), type):
        module = vars(sys.modules.get(_namespace(value).get("__module__", ""), sys)).get("__file__")
        if module and is_users(module):
            yield from (
                (f".{n}", n, v) for n, v in list(_namespace(value).items()) if n[:2] != "__"
            )
    elif kind is None and not issubclass(type(value), ModuleType | FrameType | CodeType):
        attributes = attributes_of(value)
        yield from ((f".{name}", str(name), each) for name, each in (attributes or {}).items())
        if attributes is None and not issubclass(type(value), torch.Tensor):
            inner = (each for each in gc.get_referents(value) if not issubclass(type(each), type))
            yield from (("", "", each) for each in islice(inner, _WIDEST // 10))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Those of torch's modules are as they are written, with children and parameters among them."""
    with ignoring(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
        if issubclass(type(value), sys.modules["torch"].nn.Module):
            for inner in (found.pop(name, None) for name in _OF_A_MODULE):
                found |= dict.items(inner) if issubclass(type(inner), dict) else ()
        return found
    return None


def _kept_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, defaults = function.__code__, function.__defaults__ or ()
    if is_users(code.co_filename):
        yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        yield from zip(code.co_freevars, cells, strict=True)


def last_items(container: Any) -> list[list[Any]]:
    """Gives the last few entries, each with what it holds."""
    return [_with_its_parts(item) for item in list(_last_few(container, _LAST_FEW))]


def _last_few(value: Any, count: int) -> Iterator[Any]:
    if (kind := container_type(value)) is dict:
        return islice(reversed(dict.values(value)), count)
    return islice(getattr(kind, "__reversed__", kind.__iter__)(value), count)


def _with_its_parts(item: Any, depth: int = 3) -> list[Any]:
    if type(item) in PLAIN or not depth:
        return [item]
    inner = _last_few(item, 8) if container_type(item) else (p[2] for p in islice(parts(item), 8))
    return [item, *(each for part in list(inner) for each in _with_its_parts(part, depth - 1))]


def bytes_each(items: list[list[Any]]) -> int:
    """A view keeps all of its storage, unless the other entries keep that too."""
    storages = [dict(filter(None, map(storage_of, item))) for item in items]
    shared = set.intersection(*map(set, storages)) if len(items) > 1 else set()
    own = sum(size for its in storages for key, size in its.items() if key not in shared)
    return (own + sum(_own_bytes(each) for item in items for each in item)) // max(len(items), 1)


def storage_of(value: Any) -> tuple[int, int] | None:
    """Gives the identity and the size of the memory behind a tensor or an array."""
    torch = sys.modules["torch"]
    if issubclass(type(value), torch.Tensor):
        value = (attributes_of(value) or {}).get("_local_tensor", value)  # Of a DTensor.
        with ignoring(*UNREADABLE):
            storage = torch.Tensor.untyped_storage(value)
            return storage._cdata, storage.nbytes()
    elif type(value).__module__ == "numpy" and type(value).__name__ == "ndarray":
        owner = value if value.base is None else value.base
        if type(owner) is type(value):
            return id(owner), owner.nbytes
        return storage_of(owner) or (id(value), value.nbytes)
    return None


def _own_bytes(value: Any) -> int:
    if kind := container_type(value):
        return int(kind.__sizeof__(value) + 32 * kind.__len__(value))
    return sys.getsizeof(value) if type(value) in (*PLAIN, bytearray) else 64
