"""`DIR/stacks/`: the request for stacks, and what each rank has written."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from stepscope.store import older
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document, read_snapshot
from stepscope.store.samples import Frame

VERSION = 1
FOLDER = "stacks"
REQUEST = f"{FOLDER}/request"
FROZEN_HEADER = f"stepscope stacks {VERSION}, training thread 0x1\n".encode()
_OUR_CODE = str(Path(__file__).parents[1]) + os.sep
_FROZEN_HEADER = re.compile(r"stepscope stacks (\d+), training thread (0x[0-9a-f]+)")
_THREAD = re.compile(r"^(?:Current t|T)hread (0x[0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_OUR_THREAD = re.compile(r"/stepscope/util/threads\.py.*\n\Z")  # By its outermost frame.
_FATAL = "Fatal Python error: "
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class ThreadStack(TypedDict):
    name: str
    training: bool
    frames: list[str]


class _LaterKeys(TypedDict, total=False):
    # The stacks were read from outside, since no Python could run.
    holds_the_gil: bool


class StackDump(_LaterKeys):
    version: int
    rank: int
    time: float
    step: int | None
    # The id of the request, or "hang", or "frozen".
    cause: str
    threads: list[ThreadStack]


class StackGroup(TypedDict):
    """The ranks whose training threads are in one place."""

    ranks: list[int]
    steps: list[int]
    cause: str
    time: float
    frames: list[str]
    other_threads: list[ThreadStack]


def frame_text(file: str, line: int | str | None, function: str) -> str | None:
    """Formats a frame, or gives None for our own wrappers, which are not the job's business."""
    return None if file.startswith(_OUR_CODE) else f"{function} ({file}:{line})"


def frame_texts(frames: Iterable[Frame]) -> list[str]:
    texts = (frame_text(f.file, f.line, f.function.rpartition(".")[2]) for f in frames)
    return list(filter(None, texts))


def file_name(run: str, rank: int, kind: str) -> str:
    """Names a rank's file.

    `kind` is "asked.json", "hang.json", "frozen.txt", or one of `trouble`'s.
    """
    return f"{FOLDER}/{run}-rank{rank}.{kind}"


def frozen_text(threads: list[tuple[bool, list[Frame]]]) -> bytes:
    """Formats stacks as faulthandler would write them.

    Each says first whether it is the training thread.
    """
    lines = ["Timeout (the GIL is held)!"]
    for number, (is_training, frames) in enumerate(threads, start=2):
        lines.append(f"Thread {1 if is_training else number:#x} (most recent call first):")
        lines += [f'  File "{f.file}", line {f.line} in {f.function}' for f in reversed(frames)]
    return "\n".join([*lines, "", ""]).encode(errors="replace")


def read_dump(control: ControlFolder, run: str, rank: int, kind: str) -> StackDump | None:
    for home in control.homes:
        path = home / file_name(run, rank, kind)
        with suppress(OSError):
            if kind == "frozen.txt":
                return _read_frozen(path, rank)
            return read_document(path, VERSION, StackDump)
    return None


def read_fatal(control: ControlFolder, run: str, rank: int) -> tuple[str, list[Frame]] | None:
    """Returns the fatal signal that faulthandler has noted, and the stack of the thread that got
    it.
    """
    for home in control.homes:
        with suppress(OSError):
            content = read_snapshot(home / file_name(run, rank, "frozen.txt"), 16 << 20).content
            _, mark, text = content.decode(errors="replace").partition(_FATAL)
            if mark:
                found = [Frame(name, file, int(n), "") for file, n, name in _FRAME.findall(text)]
                return text.partition("\n")[0], [
                    f for f in found[::-1] if not f.file.startswith(_OUR_CODE)
                ]
    return None


def frame_of(text: str) -> Frame:
    """Parses what `frame_text` has formatted."""
    function, _, place = text.partition(" (")
    file, _, line = place[:-1].rpartition(":")
    return Frame(function, file, int(line) if line.isdecimal() else 0, "")


def _read_frozen(path: Path, rank: int) -> StackDump | None:
    """Reads our header, and then whatever faulthandler has written."""
    snapshot = read_snapshot(path, 16 << 20)
    text = snapshot.content.decode(errors="replace").partition(_FATAL)[0]
    header, last = _FROZEN_HEADER.match(text), text.rpartition("Timeout (")[2]
    if header is None or not (found := _THREAD.findall(last)):
        return None
    threads = [
        ThreadStack(
            name=f"thread {ident}",
            training=int(ident, 16) == int(header[2], 16),
            frames=[t for f in reversed(_FRAME.findall(frames)) if (t := frame_text(*f))],
        )
        for ident, frames in found
        if not (_OUR_THREAD.search(frames) or older.is_our_thread(frames))
    ]
    time = snapshot.mtime_ns / 1e9
    return StackDump(
        version=VERSION, rank=rank, time=time, step=None, cause="frozen", threads=threads
    )
