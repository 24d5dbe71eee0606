"""Counts what the job's variables hold, so that two counts show what grows."""

import ast
import gc
import linecache
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import _lru_cache_wrapper
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from stepscope.store.samples import Frame
from stepscope.store.trouble import BYTES, ITS_PAST, Holder
from stepscope.util.signal_errors import ignoring

# Follows the real references from the job's variables, and runs none of the job's code.
#
# The garbage collector's own list would be quicker, but holds tuples that other threads are still
# filling, and a second reference to one of those makes that thread fail.


_MOST_OBJECTS, _DEEPEST, _WIDEST, _LAST_FEW, _MOST_FILES = 20_000, 10, 200, 3, 200
_CONTAINERS = (list, dict, set, deque, tuple)
PLAIN = {int, float, bool, str, bytes, type(None)}
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib(64)?/python[\d.]+t?/|^<(?!ipython-input)")
# An editable install lies outside of those folders.
_OURS = __file__.rpartition("/job/")[0] + os.sep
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
    for step, name, value in parts_of(outer.value):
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
    # A notebook's cells share one namespace, and an import puts one object into several.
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
    """Returns a frame's variables.

    Before Python 3.13, to read them fills a dictionary, which would keep them alive.
    """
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
    # An object's attributes are mostly filled by its own methods, also in an installed package.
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


def parts_of(value: Any) -> Iterator[tuple[str, str, Any]]:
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
    """Returns an object's attributes, and runs none of its code.

    Those of torch's modules are as they are written, with children and parameters among them.
    """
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
    inner = (
        _last_few(item, 8) if container_type(item) else (p[2] for p in islice(parts_of(item), 8))
    )
    return [item, *(each for part in list(inner) for each in _with_its_parts(part, depth - 1))]


def bytes_each(items: list[list[Any]]) -> int:
    """Estimates the bytes that one entry keeps alive.

    A view keeps all of its storage, unless the other entries keep that too.
    """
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


_MOST_NODES, _MOST_HOLDERS, _LARGE_BYTES = 5_000, 10, 8 << 20
# A name, then any keys and calls, and then a call or an assignment that adds to it.
_ADDS = (
    r"""{}\b['"\]]*(\[.*\]|\.\w+\(.*\))*\s*"""
    r"(\.(append|appendleft|extend|add|insert|update|setdefault|put)\(|[-+*]=|(?<=\])\s*=[^=])"
)
_SETS = r"^[^=(]*{}\b[^=(]*=[^=]"


@dataclass
class HeapEntry:
    # Its value is None, since a scan keeps nothing of the job's.
    way: Reference
    count: int
    holds: str
    bytes_each: int = 0
    has_objects: bool = False
    # Of a tensor: autograd's number for the node that made it.
    made_by: int | None = None

    def holder(self, added: int, *, in_worker: bool = False) -> Holder:
        sizes, lines = (self.count, added, self.bytes_each), _lines_that_keep(self)
        facts = in_worker, self.has_objects, self.way.through
        return Holder(self.way.path, self.holds, *sizes, lines, *facts)


HeapScan = dict[str, HeapEntry]


def take(frames: Iterable[FrameType] | None = None, earlier: HeapScan | None = None) -> HeapScan:
    """Starts from those frames, if any are given."""
    found: HeapScan = {}
    with sys.modules["torch"]._C.DisableTorchFunction():
        for each in reachable(frames):
            key = f"{each.variable.function} {each.path} {len(each.names)}"
            with ignoring(*UNREADABLE):
                entry = _entry(each.value, each._replace(value=None), (earlier or {}).get(key))
                if entry is not None and entry.count >= found.get(key, entry).count:
                    found[key] = entry
    return found


def _entry(value: Any, way: Reference, earlier: HeapEntry | None) -> HeapEntry | None:
    tensor = sys.modules["torch"].Tensor
    if issubclass(type(value), tensor) and (node := value.grad_fn) is not None:
        count = _nodes_back_to(node, earlier.made_by) if earlier and earlier.made_by else 0
        return HeapEntry(way, count, ITS_PAST, made_by=node._sequence_nr())
    size = len(value) if type(value) is bytearray else (storage_of(value) or (0, 0))[1]
    if size >= _LARGE_BYTES:
        return HeapEntry(way, size, BYTES, 1)
    if type(value) is _lru_cache_wrapper:
        return HeapEntry(way, value.cache_info().currsize, "objects")
    if (kind := container_type(value)) is None:
        return None
    items = last_items(value)
    inner = [each for item in items for each in item]
    tensors = [each for each in inner if issubclass(type(each), tensor)]
    graphs = any(each.grad_fn is not None for each in tensors)
    holds = "graphs" if graphs else "tensors" if tensors else "objects"
    has_objects = any(type(each) not in PLAIN and not container_type(each) for each in inner)
    return HeapEntry(way, kind.__len__(value), holds, bytes_each(items), has_objects)


def _nodes_back_to(root: Any, number: int) -> int:
    """Gives 0 unless the graph holds that earlier node. It tries the oldest inputs first."""
    seen, waiting = {root}, [root] if root._sequence_nr() > number else []
    while waiting and len(seen) < _MOST_NODES:
        inputs = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        if any(node._sequence_nr() == number for node in inputs):
            return len(seen)
        seen |= inputs
        later = (node for node in inputs if node._sequence_nr() > number)
        waiting += sorted(later, key=lambda node: -node._sequence_nr())
    return 0


def grown(before: HeapScan, after: HeapScan, *, in_worker: bool = False) -> list[Holder]:
    """Graphs first, and then by their size. It reads source files."""
    changes = [(e, e.count - before[key].count) for key, e in after.items() if key in before]
    changes = [(entry, added) for entry, added in changes if added > 0]
    changes.sort(key=lambda c: (c[0].holds not in (ITS_PAST, "graphs"), -c[1] * c[0].bytes_each))
    return [entry.holder(added, in_worker=in_worker) for entry, added in changes[:_MOST_HOLDERS]]


def largest_of_about(count: int, frames: Iterable[FrameType]) -> Holder | None:
    """Finds a container with about that many entries that are more than plain values."""
    found = [
        e for e in take(frames).values() if count / 4 <= e.count <= 2 * count and e.has_objects
    ]
    return min(found, key=lambda entry: abs(entry.count - count)).holder(0) if found else None


def _lines_that_keep(entry: HeapEntry) -> list[Frame]:
    # A name is looked for only where it can mean this object.
    way, variable = entry.way, entry.way.variable
    users_files = [file for file, _ in user_modules()]
    files = dict.fromkeys(filter(None, [way.class_file, *users_files]))
    for pattern in (_SETS,) if entry.holds in (ITS_PAST, BYTES) else (_ADDS, _SETS):
        for name in [re.escape(name) for name in way.names[1:] if name][::-1][:2]:
            wanted = pattern.format(rf"""[.'"]{name}""")
            if lines := [line for file in files for line in _matching(wanted, file)]:
                return lines[:3] if pattern is _ADDS else lines[-1:]
        wanted = pattern.format(rf"(?<![.\w]){re.escape(variable.name)}")
        if lines := _in_the_scope_of(variable, wanted):
            return lines[:3] if pattern is _ADDS else lines[-1:]
    return []


def _in_the_scope_of(variable: Variable, pattern: str) -> list[Frame]:
    files = filter(is_users, variable.files or [variable.file])
    found = [line for file in files for line in _matching(pattern, file)]
    if (code := variable.function) is None:
        return found
    last = max((line or 0 for _, _, line in code.co_lines()), default=0)
    return [each for each in found if code.co_firstlineno <= each.line <= last]


def _matching(pattern: str, file: str) -> list[Frame]:
    lines = linecache.getlines(file)
    numbers = [
        n for n, line in enumerate(lines, 1) if re.search(pattern, line.partition("#")[0][:300])
    ]
    with ignoring(SyntaxError, ValueError):
        tree = ast.parse("".join(lines)) if numbers else None
        return [
            Frame(_function_at(tree, number) or "<module>", file, number, "") for number in numbers
        ]
    return []


def _function_at(node: Any, line: int) -> str:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", 0) <= line <= (getattr(child, "end_lineno", None) or 0):
            named = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            name = getattr(child, "name", "") if named else ""
            return ".".join(filter(None, [name, _function_at(child, line)]))
    return ""
