"""Adds what is not read from outside to a frame: its module, and its function's class."""

import ast
import re
import sys
import tokenize
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from stepscope.host.outline import Outline
from stepscope.store.samples import Frame

_IN_A_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python[\d.]+t?)/(.*)")
_FROZEN = re.compile(r"<frozen (.*)>")
_MOST_FRAMES, _MOST_SOURCES = 20_000, 8


class Call(NamedTuple):
    name: str
    file: str
    line: int


class Frames:
    def __init__(self, root: Path, cwd: Path, *, has_class_names: bool = False) -> None:
        """The two folders are the process's, as we reach them. In a container they are not ours."""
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
            names |= set(re.findall(r"(\w+)\.acquire\(", code * (not is_own_line))) - released
            if not indent or (is_around and code.startswith(("def ", "async def "))):
                break
        return names

    def _describe(self, call: Call) -> Frame:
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
        """The outermost first."""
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
