"""The capture folder: one for each window, with a trace and a manifest from each rank."""

import gzip
import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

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
from stepscope.store.trace_json import mend_json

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
