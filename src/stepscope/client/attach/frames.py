"""Adds what py-spy does not read to a frame: its module, and its function's class."""

import ast
import re
import tokenize
from contextlib import suppress
from functools import cache
from pathlib import Path

from stepscope.client.attach.py_spy import Call
from stepscope.store.samples import Frame

_IN_A_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python[\d.]+t?)/(.*)")
_FROZEN = re.compile(r"<frozen (.*)>")


class Frames:
    def __init__(self, pid: int) -> None:
        # In a container, its files are not ours.
        self._root, self._cwd = Path(f"/proc/{pid}/root"), Path(f"/proc/{pid}/cwd")
        self.of = cache(self._describe)
        self._source = cache(self._read)
        self._functions = cache(self._parse)

    def text(self, frame: Frame) -> str:
        return "".join(self._source(frame.file).split("\n")[frame.line - 1 : frame.line])

    def _describe(self, call: Call) -> Frame:
        # Only if the name fits, since the file may have been edited since it was loaded.
        names = [
            name
            for name, first, last in self._functions(call.file)
            if first <= call.line <= last and name.rpartition(".")[2] == call.name
        ]
        return Frame(
            names[-1] if names else call.name, call.file, call.line, self._module(call.file)
        )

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
