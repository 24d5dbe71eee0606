"""The capture folder: one for each window, with a trace and a manifest from each rank."""

import gzip
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO, Any

from stepscope.errors import StepscopeError
from stepscope.store import samples
from stepscope.store.files import (
    AS_THE_UMASK,
    Access,
    atomic_file,
    encode_document,
    hidden_sibling,
    make_folder,
    size_of,
    write_atomically,
)

# Mends the invalid JSON that profilers write, so that damage costs a field and not an event.
#
# Kineto escapes no quotes, backslashes or control characters, and may write a key with no value.


EVENTS_OPEN = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|args|pid|ts)"\s*:)'
EVENT_BOUNDARY, TEXT_BOUNDARY = re.compile(_BETWEEN_EVENTS.encode()), re.compile(_BETWEEN_EVENTS)
BEFORE_AN_EVENT = re.compile(rb'\}\s*,\s*(?=\{\s*(?:"name":\s*"\w+",\s*)?"ph":\s*"\w")')
_EVENT_KEY = re.compile(r'\s*(?:^|,)\s*"(ph|cat|name|pid|tid|ts|dur|id|bp|s|args)"\s*:\s*')
_ANY_KEY = re.compile(r'\s*(?:^|,)[\s,]*"([^"\n]{1,200})"\s*:\s*')
# Whatever a name holds, these follow it.
_AFTER_THE_NAME = re.compile(r'\s*,\s*"(pid)"\s*:\s*(?=(?:-?\d+|"[^"]*")\s*,\s*"tid")')
_LAST_EVENT = re.compile(r"(?s)(.*\})[\s,]*\]\s*(?:,\s*(\"[^\"]+\"\s*:.*)|\})\s*")
_SCAN_BYTES = 256 << 10
_MOST_PIECES = 8
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda name: None)
# It keeps no event, so the collector has nothing to do. `int` refuses NaN and Infinity.
_VALIDATOR = json.JSONDecoder(object_hook=len, parse_float=len, parse_constant=int)


def event_fields(text: str, key_pattern: re.Pattern[str] = _ANY_KEY) -> dict[str, Any]:
    """Parses what stands between an object's braces. A broken string is taken as it is written."""
    found: dict[str, Any] = {}
    text = text.strip().strip(",").strip()
    key = key_pattern.search(text)
    while key is not None:
        name, start = key[1], key.end()
        of_an_event = key_pattern is _EVENT_KEY
        following = _AFTER_THE_NAME.search(text, start) if of_an_event and name == "name" else None
        with suppress(ValueError, RecursionError):
            value, end = _LENIENT.raw_decode(text, start)
            key = key_pattern.match(text, end)
            whole = following is None or following.start() == end
            if whole and (key is not None or end == len(text)):
                found[name] = value
                continue
        if of_an_event and name == "args":  # They come last.
            return found | {name: event_fields(text[start:].removeprefix("{").removesuffix("}"))}
        key = following or key_pattern.search(text, start)
        written = text[start : None if key is None else key.start()]
        if written.startswith('"'):
            found[name] = written[1:].removesuffix('"')
    return found


def parse_event(text: str) -> dict[str, Any]:
    return event_fields(text.strip().removeprefix("{").removesuffix("}"), _EVENT_KEY)


def end_of_event(text: str, start: int) -> "re.Match[str] | None":
    """Finds the end of an event.

    A name may hold what looks like a boundary, but an event has a time before its end.
    """
    first = None
    for _, boundary in zip(range(_MOST_PIECES), TEXT_BOUNDARY.finditer(text, start), strict=False):
        first = first or boundary
        if '"ts"' in text[start : boundary.start()] or '"pid"' in text[start : boundary.start()]:
            return boundary
    return first


def mend_json(trace: IO[bytes]) -> Iterator[bytes]:
    """Yields a Kineto trace as valid JSON, in pieces too short to hold the GIL for long."""
    text = trace.read(_SCAN_BYTES)
    while not (opening := EVENTS_OPEN.search(text)) and (more := trace.read(_SCAN_BYTES)):
        text += more
    if opening is None:
        yield text
        return
    head, text = text[: opening.end()], text[opening.end() :]
    if not _is_valid(head, b"]}"):
        entries = event_fields(_text(head[: opening.start()]).strip().removeprefix("{"))
        head = _json(entries | {"traceEvents": []})[:-2]
    yield head
    while more := trace.read(_SCAN_BYTES):
        text += more
        for cut in list(BEFORE_AN_EVENT.finditer(text, max(len(text) - 16384, 0)))[-1:]:
            yield _events(text[: cut.start() + 1]) + text[cut.start() + 1 : cut.end()]
            text = text[cut.end() :]
    if _is_valid(b'{"":[', text) or not (end := _LAST_EVENT.fullmatch(_text(text))):
        yield text
        return
    tail = event_fields((end[2] or "").strip().removesuffix("}"))
    yield _events(end[1].encode()) + b"]" + (b"," + _json(tail)[1:] if tail else b"}")


def _events(raw: bytes) -> bytes:
    if _is_valid(b"[", raw, b"]"):
        return raw
    text, at, pieces = _text(raw), 0, []
    # The last event needs a boundary too, or one within its name would be taken for it.
    bounded = text + ',{"ph":'
    while at < len(text):
        boundary = end_of_event(bounded, at)
        piece = text[at : None if boundary is None else boundary.start() + 1]
        pieces.append(own if _is_valid(own := piece.encode()) else _json(parse_event(piece)))
        at = len(text) if boundary is None else boundary.end()
    return b",\n".join(pieces)


def _is_valid(*parts: bytes) -> bool:
    try:
        _VALIDATOR.decode(b"".join(parts).decode())
    except (ValueError, RecursionError):
        return False
    return True


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


VERSION = 1
CAPTURE_MANIFEST = "capture.manifest"
CAPTURE_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]+-step\d+(-\d+)?")
OUR_FILE = re.compile(
    r"capture\.manifest|rank\d+(_.*_ascend_pt(_op_args)?|_numerics"
    r"|\.(pt\.trace\.json(\.gz)?|manifest|samples|holders|memory\.pickle|digest|prof(\.txt)?))"
)
# What torch_npu and CANN write into a result. People keep their own files there too.
_ASCEND_TABLES = (
    "api_statistic|data_preprocess|hccs|kernel_details|l2_cache|memory_record|nic|npu_module_mem"
    "|op_statistic|operator_details|operator_memory|pcie|roce|soc_pmu|step_trace_time|task_time"
)
IN_AN_ASCEND_RESULT = (
    r"profiler_(info(_\d+)?|metadata)\.json|FRAMEWORK/torch\.\w+|logs/profiler_[\w.-]+\.log(\.\d+)?"
    rf"|ASCEND_PROFILER_OUTPUT/(({_ASCEND_TABLES})\.csv|analyse\.done"
    r"|(analysis|ascend_pytorch_profiler(_\d+)?)\.db|(communication(_matrix)?|trace_view)\.json)"
    r"|PROF_\w+/((host|device_\d+)/(data/[^/]+|sqlite/\w+\.db|[^/]+\.done"
    r"|(info\.json|sample\.json|\w+_info|\w+_start\.log|incompatible_features\.json)(\.\d+)?)"
    r"|mindstudio_profiler_log/\w+\.log(\.\d+)?|mindstudio_profiler_output/README\.txt"
    r"|(mindstudio_profiler_output/\w+|msprof)_\d{14,}\.(csv|json|db)"
    r"|analyze/communication\w*\.(json|db))"
)
_CHUNK_BYTES = 1 << 20


@dataclass
class Manifest:
    """What one rank recorded."""

    version: int
    capture: str
    request: str
    origin: str
    trigger: dict[str, Any] | None
    control: str
    config: dict[str, Any]
    job: str
    run: str
    host: str
    pid: int
    rank: int
    world_size: int
    planned_step: int
    first_step: int
    first_global_step: int | None
    steps: int
    late: bool
    partial: bool
    reason: str | None
    started: float
    backend: str
    activities: list[str]
    close: dict[str, str]
    pause_ms: float
    trace: str
    cprofile: str | None
    warnings: list[str]
    versions: dict[str, str]
    # By collector.
    files: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class CaptureManifest:
    """Which ranks are in a capture. Ranks are written as in `0,2-5`."""

    version: int
    capture: str
    world_size: int
    complete: bool
    saved: str
    # By the reason.
    late_or_partial: dict[str, str]
    missing: dict[str, str]
    not_selected: str


def capture_name(run: str, step: int) -> str:
    return f"{run}-step{step:06d}"


def manifest_path(folder: Path, rank: int) -> Path:
    """Returns the path of a rank's manifest.

    JSON, but not named so: HolisticTraceAnalysis takes every .json file for a trace.
    """
    return folder / f"rank{rank}.manifest"


def claim_folder(prof_dir: Path, name: str, rank: int, access: Access) -> Path:
    """Makes the capture's folder, numbered further if this rank has been at that step before."""
    folder, number = prof_dir / name, 1
    while any(folder.glob(f"rank{rank}[._]*")):
        number += 1
        folder = prof_dir / f"{name}-{number}"
    make_folder(folder, access)
    return folder


def claim_name(trace: Path) -> Path:
    """Frees a name that the daemon's CLI has promised.

    Returns the path for its manifest.

    An earlier trace of that name moves aside, with its other files, to NAME.1 or the next number.
    """
    trace.parent.mkdir(parents=True, exist_ok=True)
    manifest = trace.with_name(f"{trace.name}.manifest")
    sampled = trace.with_name(f"{trace.name}{samples.SUFFIX}")
    taken = [path for path in (trace, manifest, sampled) if os.path.lexists(path)]
    number = next(n for n in count(1) if not any(os.path.lexists(f"{p}.{n}") for p in taken))
    for path in taken:
        os.rename(path, f"{path}.{number}")
    return manifest


def write_manifest(path: Path, manifest: Manifest, *, replace: bool = False) -> None:
    write_atomically(path, encode_document(manifest, indent=2), replace=replace)


def check_writable(prof_dir: Path, cap_mb: float | None, access: Access = AS_THE_UMASK) -> None:
    """Raises unless another capture may be written here."""
    make_folder(prof_dir, access)
    probe = hidden_sibling(prof_dir / "probe")
    write_atomically(probe, b"probe")
    probe.unlink()
    if cap_mb is None:
        return
    captures = [path for path in prof_dir.iterdir() if CAPTURE_NAME.fullmatch(path.name)]
    if (used_mb := sum(map(size_of, captures)) / 2**20) >= cap_mb:
        raise StepscopeError(
            f"its captures take {used_mb:.1f} MB, and max_disk_mb is {cap_mb:g}. "
            "Move some away or raise the cap; nothing was deleted"
        )


def copy_trace(
    source: Path, target: Path, header: dict[str, Any], on_progress: Callable[[], None]
) -> None:
    """Copies a trace as valid JSON, with the entries of `header` put first.

    Kineto could add them itself, but it does not escape names and it rewrites backslashes.
    """
    entries = "".join(f"\n  {json.dumps(k)}: {json.dumps(v)}," for k, v in header.items())
    with open(source, "rb") as trace, atomic_file(target, replace=False) as file:
        compress = target.suffix == ".gz"
        with gzip.GzipFile("", "wb", 3, file) if compress else nullcontext(file) as output:
            chunks = mend_json(trace)
            output.write(next(chunks).replace(b"{", b"{" + entries.encode(), 1))
            for chunk in chunks:
                output.write(chunk)
                on_progress()


def copy_folder(source: Path, target: Path, on_progress: Callable[[], None]) -> None:
    def copy(from_path: str, to_path: str) -> None:
        with open(from_path, "rb") as original, open(to_path, "xb") as copied:
            while chunk := original.read(_CHUNK_BYTES):
                copied.write(chunk)
                on_progress()
        shutil.copymode(from_path, to_path)

    temporary = hidden_sibling(target)
    try:
        shutil.copytree(source, temporary, copy_function=copy)
        os.rename(temporary, target)
    except shutil.Error as error:
        raise StepscopeError(error.args[0][0][2]) from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
