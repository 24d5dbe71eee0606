"""What a file's source adds to a stack that was read from outside: classes, loops and locks."""

import ast
import re
import sys
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from stepscope.store.samples import Frame

_NO_GRADIENTS = ("no_grad", "inference_mode", "set_grad_enabled(False)")
_CLOCKS = ("time", "monotonic", "perf_counter")
_Loop = ast.For | ast.While


class LoopEnd(Enum):
    """When a loop does."""

    WITH_ITS_ITEMS = auto()
    # It counts towards its limit, or works until a certain time. It may also be going nowhere.
    BY_A_COUNT = auto()
    ON_A_CONDITION = auto()
    NEVER = auto()


class Outline:
    """What a file's source shows and a stack does not: its loops, and where gradients are off."""

    def __init__(self, source: str) -> None:
        nodes: list[ast.AST] = []
        with suppress(SyntaxError, ValueError, RecursionError):
            nodes = list(ast.walk(ast.parse(source)))
        self._loops = [node for node in nodes if isinstance(node, _Loop)]
        self._functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        self._without_gradients = [
            node
            for node in nodes
            if isinstance(node, ast.With)
            and any(name in ast.unparse(item) for item in node.items for name in _NO_GRADIENTS)
        ]
        whiles = [loop for loop in self._loops if isinstance(loop, ast.While)]
        # The lines that sleep between two looks at a condition, and all that sleep in a `while`.
        self.polls = {each.lineno for loop in whiles for each in _polling_sleeps(loop)}
        self.rests = {each.lineno for loop in whiles for each in loop.body if _is_a_sleep(each)}

    def has_no_gradients(self, line: int) -> bool:
        return any(_holds(block, line) for block in self._without_gradients)

    def loops_around(self, line: int) -> list[tuple[int, int, bool]]:
        """Gives their lines, the innermost first, and whether the line gets its own result."""
        loops = self._around(line)
        return [(loop.lineno, loop.end_lineno or line, _feeds_back(loop, line)) for loop in loops]

    def endings_around(self, line: int) -> list[tuple[int, LoopEnd]]:
        """Gives the first line of each loop, the innermost first."""
        return [(loop.lineno, _ending(loop)) for loop in self._around(line)]

    def _around(self, line: int) -> list[_Loop]:
        begins = max((each.lineno for each in self._functions if _holds(each, line)), default=0)
        return [loop for loop in self._loops[::-1] if loop.lineno > begins and _holds(loop, line)]


def _ending(loop: _Loop) -> LoopEnd:
    # A `for` that sleeps and may leave early tries something again and again.
    ways_out = ast.Break | ast.Return | ast.Raise | ast.Yield | ast.YieldFrom
    leaves = any(isinstance(each, ways_out) for each in ast.walk(loop))
    if leaves and "sleep" in _called(loop):
        return LoopEnd.ON_A_CONDITION
    if isinstance(loop, ast.For):
        if _called(loop.iter)[:1] not in (["count"], ["cycle"]):
            return LoopEnd.WITH_ITS_ITEMS
    elif not isinstance(loop.test, ast.Constant):
        return LoopEnd.BY_A_COUNT if _counts(loop) else LoopEnd.ON_A_CONDITION
    return LoopEnd.ON_A_CONDITION if leaves else LoopEnd.NEVER


def _counts(loop: ast.While) -> bool:
    # What it only tries to add, as from a queue, may never come.
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Try | ast.With | ast.Continue) for node in inside):
        return False
    if {*_called(loop.test)} & {*_CLOCKS}:
        return bool({name for each in loop.body for name in _called(each)} - {*_CLOCKS, "sleep"})
    steps = (
        each
        for each in inside
        if isinstance(each, ast.AugAssign)
        or (isinstance(each, ast.Expr) and _called(each)[:1] in (["append"], ["extend"], ["pop"]))
    )
    return any(_written(each) & _names(loop.test) for each in steps)


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _called(node: ast.AST) -> list[str]:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [ast.unparse(call.func).rpartition(".")[2] for call in calls]


def _is_a_sleep(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and _called(statement)[:1] == ["sleep"]


def _polling_sleeps(loop: ast.While) -> Iterator[ast.stmt]:
    # A sleep among other calls stands for work, and so does one in a loop that never ends.
    called, rest = _called(loop.test), [each for each in loop.body if not _is_a_sleep(each)]
    leaves = any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(loop))
    ends = leaves or not (isinstance(loop.test, ast.Constant) or {*called} & {*_CLOCKS})
    ends |= bool({*called} - {*_CLOCKS})
    if ends and all(isinstance(each, ast.If | ast.Try | ast.Assign) for each in rest):
        yield from filter(_is_a_sleep, loop.body)
    for statement in rest:
        if isinstance(statement, ast.Try):
            yield from (s for handler in statement.handlers for s in handler.body if _is_a_sleep(s))
        elif isinstance(statement, ast.If):
            tries_again = isinstance(statement.body[-1], ast.Continue)
            yield from filter(_is_a_sleep, statement.body if tries_again else ())
            yield from filter(_is_a_sleep, statement.orelse if len(statement.orelse) == 1 else ())


def _names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        return {ast.unparse(node)}
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _names(child)}


def _feeds_back(loop: _Loop, line: int) -> bool:
    """Follows the line's result once around the loop, to the first argument of its call.

    An RNN that is evaluated also gets its own state back, but beside new data.
    """
    simple = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr
    inside = sorted((s for s in ast.walk(loop) if isinstance(s, simple)), key=lambda s: s.lineno)
    if (at := next((n for n, each in enumerate(inside) if _holds(each, line)), None)) is None:
        return False
    derived = _written(inside[at])
    for statement in [*inside[at + 1 :], None, *inside[:at]]:
        if statement is None:
            derived -= _names(loop.target) if isinstance(loop, ast.For) else set()
        elif statement.value is not None and _names(statement.value) & derived:
            derived |= _written(statement)
        elif isinstance(statement, ast.Assign):
            derived -= {name.id for each in statement.targets for name in _plain_targets(each)}
    firsts = _first_arguments(inside[at])
    # A running total is given to a call too, but then the model's own call lies beside it.
    totals = _written(inside[at]) if any(not _names(each) & derived for each in firsts) else set()
    return any(_names(first) & (derived - totals) for first in firsts)


def _first_arguments(statement: ast.stmt) -> list[ast.AST]:
    # Those that are constants, such as the dimension of an `argmax`, are left out.
    calls = [each for each in ast.walk(statement) if isinstance(each, ast.Call)]
    return [first for call in calls for first in [*call.args, *call.keywords][:1] if _names(first)]


def _plain_targets(target: ast.expr) -> list[ast.Name]:
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return [part for part in parts if isinstance(part, ast.Name)]


def _written(statement: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr) -> set[str]:
    # A call such as `tokens.append(token)` writes to its object.
    if isinstance(statement, ast.Expr):
        function = getattr(statement.value, "func", None)
        return _names(function.value) if isinstance(function, ast.Attribute) else set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    bases = (each.value if isinstance(each, ast.Subscript) else each for each in targets)
    return {name for base in bases for name in _names(base)}


_IN_A_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python[\d.]+t?)/(.*)")
_FROZEN = re.compile(r"<frozen (.*)>")
_MOST_FRAMES, _MOST_SOURCES = 20_000, 8


class CallSite(NamedTuple):
    name: str
    file: str
    line: int


class Frames:
    """Adds what is not read from outside to a frame: its module, and its function's class."""

    def __init__(self, root: Path, cwd: Path, *, has_class_names: bool = False) -> None:
        # The two folders are the process's, as we reach them. In a container they are not ours.
        self._root, self._cwd, self._has_class_names = root, cwd, has_class_names
        # By file, where the process itself has told.
        self.modules: dict[str, str] = {}
        self.of = lru_cache(_MOST_FRAMES)(self._describe)
        self.text = lru_cache(_MOST_FRAMES)(self._text)
        self.entered = lru_cache(_MOST_FRAMES)(self._entered)
        self._source = lru_cache(_MOST_SOURCES)(self._read)
        self._functions = cache(self._parse)
        self.outline = lru_cache(_MOST_SOURCES)(lambda file: Outline(self._source(file)))

    def _text(self, frame: Frame) -> str:
        return "".join(self._source(frame.file).split("\n")[frame.line - 1 : frame.line])

    def _entered(self, frame: Frame) -> set[str]:
        """Names what the line lies in a `with` of, or after an `acquire` of, by its last word."""
        names, released, indent = set[str](), set[str](), None
        for line in reversed(self._source(frame.file).split("\n")[: frame.line]):
            if not (code := line.lstrip()) or code.startswith("#"):
                continue
            depth, is_own_line = len(line) - len(code), indent is None
            is_around, indent = indent is not None and depth < indent, min(depth, indent or depth)
            if is_around and code.startswith("with "):
                names.update(re.findall(r"(\w+)\s*[:,]", code))
            released.update(re.findall(r"(\w+)\.release\(", code))
            names |= set(re.findall(r"(\w+)\.acquire\(", "" if is_own_line else code)) - released
            if not indent or (is_around and code.startswith(("def ", "async def "))):
                break
        return names

    def _describe(self, call: CallSite) -> Frame:
        # Only if the name fits, since the file may have been edited since it was loaded.
        names = [
            name
            for name, first, last in (() if self._has_class_names else self._functions(call.file))
            if first <= call.line <= last and name.rpartition(".")[2] == call.name
        ]
        file = sys.intern(call.file)
        module = self.modules.get(file) or self.modules.setdefault(file, self._module(file))
        return Frame(names[-1] if names else call.name, file, call.line, module)

    def _path(self, file: str) -> Path:
        root, cwd = (self._root, self._cwd) if self._cwd.exists() else (Path("/"), Path())
        return root / file[1:] if file.startswith("/") else cwd / file

    def _module(self, file: str) -> str:
        if match := _FROZEN.fullmatch(file) or _IN_A_LIBRARY.fullmatch(file):
            parts = match[1].split("/")
        else:
            path = self._path(file)
            parts = [path.name]
            with suppress(OSError):
                while (path := path.parent).name and (path / "__init__.py").exists():
                    parts.insert(0, path.name)
        return ".".join(parts).removesuffix(".py").removesuffix(".__init__")

    def _read(self, file: str) -> str:
        with suppress(OSError, SyntaxError, ValueError):
            if self._path(file).is_file():
                with tokenize.open(self._path(file)) as source:
                    return source.read()
        return ""

    def _parse(self, file: str) -> list[tuple[str, int, int]]:
        """Lists a file's functions, the outermost first."""
        found, queue = [], list[tuple[ast.AST, str]]()
        with suppress(SyntaxError, ValueError, RecursionError):
            queue.append((ast.parse(self._source(file)), ""))
        for node, prefix in queue:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found.append((prefix + node.name, node.lineno, node.end_lineno or node.lineno))
                prefix += f"{node.name}.<locals>."
            elif isinstance(node, ast.ClassDef):
                prefix += f"{node.name}."
            children = ast.iter_child_nodes(node)
            queue += [(child, prefix) for child in children if not isinstance(child, ast.expr)]
        return found
