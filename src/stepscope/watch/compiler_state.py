"""What torch.compile has had to compile again, and where its graphs break.

It reads the compiler's own records, and so adds nothing to a compilation.
"""

import sys
from typing import Any

from stepscope.store.samples import Frame
from stepscope.store.step_facts import CompiledFunction, Compiler, GraphBreak

_MOST_KEPT, _LONGEST_TEXT = 20, 200
_LIMITS = ("recompile limit exceeded", "recompile_limit reached", "cache_size_limit reached")


class CompilerState:
    def __init__(self) -> None:
        self.known = Compiler()
        self._last_record: object = None
        # Both are by the compiler's own number for a function.
        self._frames: dict[str, Frame] = {}
        self._functions: dict[str, CompiledFunction] = {}
        self._breaks: dict[Frame, GraphBreak] = {}

    def read(self, step: int) -> None:
        utils = getattr(sys.modules.get("torch._dynamo.utils"), "__dict__", {})
        records = utils.get("_compilation_metrics")
        if not records or records[-1] is self._last_record:
            return
        records = list(records)
        seen = [n for n, record in enumerate(records, 1) if record is self._last_record]
        self._last_record = records[-1]
        for record in records[max(seen, default=0) :]:
            self._add(record, step)
        for reason in utils.get("graph_break_reasons", [])[-10 * _MOST_KEPT :]:
            if (found := _graph_break(reason)) and len(self._breaks) < _MOST_KEPT:
                self._breaks.setdefault(found.frame, found)
        worst = sorted(self._functions.values(), key=lambda f: (not f.is_at_the_limit, -f.count))
        self.known = Compiler(tuple(worst[:_MOST_KEPT]), tuple(self._breaks.values()))

    def _add(self, record: Any, step: int) -> None:
        """The record of the attempt that meets the limit has a number, and no name."""
        number, _, earlier = str(getattr(record, "compile_id", "")).rpartition("/")
        if getattr(record, "co_name", None):
            self._frames[number] = Frame(
                record.co_name, record.co_filename, record.co_firstlineno, ""
            )
        failure = str(getattr(record, "fail_reason", ""))
        is_at_the_limit = any(words in failure for words in _LIMITS)
        count = int(earlier.partition("_")[0] or 0) if earlier[:1].isdecimal() else 0
        is_a_compilation = is_at_the_limit or getattr(record, "co_name", None)
        if count and is_a_compilation and number in self._frames:
            guard = str(getattr(record, "recompile_reason", None) or "").partition(": ")[2]
            self._functions[number] = CompiledFunction(
                self._frames[number],
                count + (not is_at_the_limit),
                _first_line(guard.partition("  #")[0]),
                step,
                is_at_the_limit,
            )


def _graph_break(reason: Any) -> GraphBreak | None:
    calls = [call for call in reason.user_stack or () if "/torch/" not in call.filename]
    if not calls:
        return None
    frame = Frame(calls[-1].name, calls[-1].filename, calls[-1].lineno or 0, "")
    return GraphBreak(frame, _first_line(str(reason.reason)))


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_LONGEST_TEXT]
