"""Counts what the job's variables hold, so that two counts show what grows."""

import ast
import linecache
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import _lru_cache_wrapper
from types import FrameType
from typing import Any

from stepscope.base.signal_errors import ignoring
from stepscope.sampling import references
from stepscope.sampling.references import Reference, Variable
from stepscope.store.samples import Frame
from stepscope.store.trouble import BYTES, ITS_PAST, Holder

_MOST_NODES, _MOST_HOLDERS, _LARGE_BYTES = 5_000, 10, 8 << 20
# A name, then any keys and calls, and then a call or an assignment that adds to it.
_ADDS = (
    r"""{}\b['"\]]*(\[.*\]|\.\w+\(.*\))*\s*"""
    r"(\.(append|appendleft|extend|add|insert|update|setdefault|put)\(|[-+*]=|(?<=\])\s*=[^=])"
)
_SETS = r"^[^=(]*{}\b[^=(]*=[^=]"


@dataclass
class Entry:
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


HeapScan = dict[str, Entry]


def take(frames: Iterable[FrameType] | None = None, earlier: HeapScan | None = None) -> HeapScan:
    """Starts from those frames, if any are given."""
    found: HeapScan = {}
    with sys.modules["torch"]._C.DisableTorchFunction():
        for each in references.reachable(frames):
            key = f"{each.variable.function} {each.path} {len(each.names)}"
            with ignoring(*references.UNREADABLE):
                entry = _entry(each.value, each._replace(value=None), (earlier or {}).get(key))
                if entry is not None and entry.count >= found.get(key, entry).count:
                    found[key] = entry
    return found


def _entry(value: Any, way: Reference, earlier: Entry | None) -> Entry | None:
    tensor = sys.modules["torch"].Tensor
    if issubclass(type(value), tensor) and (node := value.grad_fn) is not None:
        count = _nodes_back_to(node, earlier.made_by) if earlier and earlier.made_by else 0
        return Entry(way, count, ITS_PAST, made_by=node._sequence_nr())
    size = len(value) if type(value) is bytearray else (references.storage_of(value) or (0, 0))[1]
    if size >= _LARGE_BYTES:
        return Entry(way, size, BYTES, 1)
    if type(value) is _lru_cache_wrapper:
        return Entry(way, value.cache_info().currsize, "objects")
    if (kind := references.container_type(value)) is None:
        return None
    items = references.last_items(value)
    inner = [each for item in items for each in item]
    tensors = [each for each in inner if issubclass(type(each), tensor)]
    graphs = any(each.grad_fn is not None for each in tensors)
    holds = "graphs" if graphs else "tensors" if tensors else "objects"
    has_objects = any(
        type(each) not in references.PLAIN and not references.container_type(each) for each in inner
    )
    return Entry(way, kind.__len__(value), holds, references.bytes_each(items), has_objects)


def _nodes_back_to(root: Any, number: int) -> int:
    """Gives 0 unless the graph holds that earlier node. It tries the oldest inputs first."""
    seen, waiting = {root}, [root] * (root._sequence_nr() > number)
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


def _lines_that_keep(entry: Entry) -> list[Frame]:
    """A name is looked for only where it can mean this object."""
    way, variable = entry.way, entry.way.variable
    users_files = [file for file, _ in references.user_modules()]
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
    files = filter(references.is_users, variable.files or [variable.file])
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
