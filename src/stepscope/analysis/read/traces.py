"""Picks the reader for a source."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepscope.analysis.model.trace import Trace
from stepscope.analysis.read import (
    ascend_db,
    ascend_tables,
    chrome,
    event_table,
    nsight,
    sqlite_file,
)
from stepscope.analysis.read.json_stream import Progress
from stepscope.analysis.read.sources import ASCEND_DATABASE, ASCEND_OUTPUT
from stepscope.errors import StepscopeError, describe

_NOT_PARSED = (
    'it is not parsed yet. Capture with "analyse": true, '
    "or run torch_npu.profiler.profiler.analyse on it"
)
_NO_EVENTS = (
    "it has none of trace_view.json, kernel_details.csv, step_trace_time.csv and "
    "ascend_pytorch_profiler.db"
)
_NO_COUNTERS = "This result has no AI Core counters, so slow kernels are not looked for."
_HOW_TO_GET_THEM = (
    " Packets, links and most calls into CANN need Level1 too. `stepscope capture DIR` records all "
    'these, as does "experimental_config": {"profiler_level": "Level1", "aic_metrics": '
    '"PipeUtilization"}.'
)


class _Files:
    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextmanager
    def noting_failure(self, path: Path) -> Iterator[Path | None]:
        try:
            yield path if path.is_file() else None
        except (OSError, StepscopeError) as error:
            why = describe(error)
            self.failures.append(why if why.startswith(path.name) else f"{path.name}: {why}")
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            self.failures.append(f"{path.name}: it is damaged, or of an unknown layout ({error})")


def _read_ascend_result(output: Path, on_progress: Progress, processes: int) -> Trace:
    """Joins the files of one rank's Ascend result. An unreadable one is left out, and named."""
    files = _Files()
    trace = _events(files, output, on_progress, processes)
    with files.noting_failure(output / "operator_memory.csv") as path:
        trace.allocations = ascend_tables.read_memory(path) if path else trace.allocations
    with files.noting_failure(output.parent / "profiler_metadata.json") as path:
        ascend_tables.add_metadata(trace, json.loads(path.read_bytes()) if path else {})
    for each in sorted(output.parent.glob("PROF_*/device_*/info.json.*[0-9]"))[:1]:
        with files.noting_failure(each):
            ascend_tables.add_card(trace, each)
    _add_communication(files, output, trace)
    trace.notes += [f"Left out: {failure}." for failure in files.failures]
    if len(trace.device) and not any(each.unit for each in trace.ascend.kernels.values()):
        settings = (path.read_bytes() for path in output.parent.glob("profiler_info*.json"))
        were_asked_for = any(b"ACL_AICORE_PIPE_UTILIZATION" in each for each in settings)
        trace.notes.append(_NO_COUNTERS + ("" if were_asked_for else _HOW_TO_GET_THEM))
    return trace


def _events(files: _Files, output: Path, on_progress: Progress, processes: int) -> Trace:
    traces: list[Trace] = []
    with files.noting_failure(output / "trace_view.json") as path:
        traces += [next(chrome.read(path, on_progress, processes))] if path else []
    databases = sorted(path for path in output.glob("*.db") if ASCEND_DATABASE.match(path.name))
    for each in [] if traces else databases[:1]:
        with files.noting_failure(each):
            traces.append(ascend_db.read(each))
    with files.noting_failure(output / "kernel_details.csv") as path:
        traces += [ascend_tables.read_kernel_details(path)] if path else []
    with files.noting_failure(output / "step_trace_time.csv") as path:
        traces += [ascend_tables.read_step_totals(path)] if path and not traces else []
    if not traces:
        is_parsed = any(output.glob("*.csv")) or any(output.glob("*.json"))
        raise StepscopeError(
            "; ".join(files.failures) or (_NO_EVENTS if is_parsed else _NOT_PARSED)
        )
    if len(traces) == 2:
        ascend_tables.add_details(*traces)
    return traces[0]


def _add_communication(files: _Files, output: Path, trace: Trace) -> None:
    found = trace.ascend
    with files.noting_failure(output / "communication.json") as path:
        found.transfers = ascend_tables.read_transfers(path) if path else []
    with files.noting_failure(output / "communication_matrix.json") as path:
        found.links = ascend_tables.read_links(path, found.groups) if path else []
    with files.noting_failure(output / "analysis.db") as path:
        if path and not (found.transfers and found.links):
            with sqlite_file.opened(path) as database:
                found.transfers = found.transfers or ascend_tables.query_transfers(database)
                found.links = found.links or ascend_tables.query_links(database, found.groups)
            trace.notes += database.notes


def read(source: Path, on_progress: Progress, processes: int = 1) -> Iterator[Trace]:
    """Gives one trace for each device."""
    for trace in _unchecked(source, on_progress, processes):
        event_table.correct_device_events(trace)
        yield trace


def _unchecked(source: Path, on_progress: Progress, processes: int) -> Iterator[Trace]:
    if source.is_dir():
        output = source if source.name == ASCEND_OUTPUT else source / ASCEND_OUTPUT
        yield _read_ascend_result(output, on_progress, processes)
    elif source.suffix.lower() == ".csv" and source.is_file():
        yield ascend_tables.read_kernel_details(source)
    elif source.suffix.lower() == ".db" and source.is_file():
        yield ascend_db.read(source)
    elif source.suffix.lower() == ".sqlite" and source.is_file():
        yield from nsight.read(source)
    elif source.suffix.lower() in (".nsys-rep", ".qdrep"):
        raise StepscopeError(
            "only nsys can read it. Export it first: nsys export --type sqlite FILE"
        )
    else:
        yield from chrome.read(source, on_progress, processes)
