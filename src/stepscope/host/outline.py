"""What a file's source shows and a stack does not: its loops, and where gradients are off."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

_NO_GRADIENTS = ("no_grad", "inference_mode", "set_grad_enabled(False)")
_CLOCKS = ("time", "monotonic", "perf_counter")
_Loop = ast.For | ast.While


class Ends(Enum):
    """When a loop does."""

    WITH_ITS_ITEMS = auto()
    # It counts towards its limit, or works until a certain time. It may also be going nowhere.
    BY_A_COUNT = auto()
    ON_A_CONDITION = auto()
    NEVER = auto()


class Outline:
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

    def endings_around(self, line: int) -> list[tuple[int, Ends]]:
        """Gives the first line of each loop, the innermost first."""
        return [(loop.lineno, _ending(loop)) for loop in self._around(line)]

    def _around(self, line: int) -> list[_Loop]:
        begins = max((each.lineno for each in self._functions if _holds(each, line)), default=0)
        return [loop for loop in self._loops[::-1] if loop.lineno > begins and _holds(loop, line)]


def _ending(loop: _Loop) -> Ends:
    """A `for` that sleeps and may leave early tries something again and again."""
    ways_out = ast.Break | ast.Return | ast.Raise | ast.Yield | ast.YieldFrom
    leaves = any(isinstance(each, ways_out) for each in ast.walk(loop))
    if leaves and "sleep" in _called(loop):
        return Ends.ON_A_CONDITION
    if isinstance(loop, ast.For):
        if _called(loop.iter)[:1] not in (["count"], ["cycle"]):
            return Ends.WITH_ITS_ITEMS
    elif not isinstance(loop.test, ast.Constant):
        return Ends.BY_A_COUNT if _counts(loop) else Ends.ON_A_CONDITION
    return Ends.ON_A_CONDITION if leaves else Ends.NEVER


def _counts(loop: ast.While) -> bool:
    """What it only tries to add, as from a queue, may never come."""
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
    """A sleep among other calls stands for work, and so does one in a loop that never ends."""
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
    """Those that are constants, such as the dimension of an `argmax`, are left out."""
    calls = [each for each in ast.walk(statement) if isinstance(each, ast.Call)]
    return [first for call in calls for first in [*call.args, *call.keywords][:1] if _names(first)]


def _plain_targets(target: ast.expr) -> list[ast.Name]:
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return [part for part in parts if isinstance(part, ast.Name)]


def _written(statement: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr) -> set[str]:
    """A call such as `tokens.append(token)` writes to its object."""
    if isinstance(statement, ast.Expr):
        function = getattr(statement.value, "func", None)
        return _names(function.value) if isinstance(function, ast.Attribute) else set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    bases = (each.value if isinstance(each, ast.Subscript) else each for each in targets)
    return {name for base in bases for name in _names(base)}
