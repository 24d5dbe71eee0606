"""The user's own places in a stack."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from stepscope.analysis.model import code
from stepscope.analysis.model.code import Origin
from stepscope.analysis.model.digest import Place
from stepscope.store.samples import Frame

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*?)(/__init__)?\.py$")
_IN_A_MESSAGE = re.compile(r'File "(.*)", line (\d+), in (.*)')


def with_modules(frames: Iterable[Frame]) -> list[Frame]:
    """For frames of which only the file is known."""
    found = [(frame, _INSTALLED.match(frame.file)) for frame in frames]
    return [
        Frame(f.function, f.file, f.line, match[1].replace("/", "."))
        if match and not f.module
        else f
        for f, match in found
    ]


def of_torchs_frames(frames: Any) -> list[Frame]:
    """From a dump or a snapshot, where the innermost comes first and some may be C++."""
    python = [
        Frame(str(each.get("name")), each["filename"], each["line"], "")
        for each in (frames if isinstance(frames, list) else ())
        if isinstance(each, dict)
        and isinstance(each.get("line"), int)
        and isinstance(each.get("filename"), str)
        and each["filename"].endswith(".py")
    ]
    return with_modules(python[::-1])


def in_a_message(message: str) -> list[Frame]:
    """A DataLoader raises its worker's error again, with the first traceback as text."""
    found = _IN_A_MESSAGE.findall(message)
    return with_modules(Frame(name, file, int(line), "") for file, line, name in found)


def where(frames: Sequence[Frame]) -> list[Place]:
    """The innermost three that are the user's, or else a library's."""
    named = [frame for frame in with_modules(frames) if not code.is_anonymous(frame)]
    for origins in ((Origin.USER,), (Origin.PACKAGE,), (Origin.LIBRARY,)):
        if own := [code.place(frame) for frame in named if code.origin(frame) in origins]:
            return list(dict.fromkeys(own[::-1]))[:3]
    return []


def at(frames: Sequence[Frame]) -> str:
    """Such as " in load (data.py:17), inside Queue.get", or nothing."""
    if not (places := where(frames)):
        return ""
    inner = code.place(with_modules(frames[-1:])[0])
    return f" in {places[0]}" + f", inside {inner.function}" * (inner.file != places[0].file)
