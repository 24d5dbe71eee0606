"""Picks the reader for a source."""

from pathlib import Path

from stepscope.analysis.model.trace import Trace
from stepscope.analysis.readers import ascend_csv, chrome
from stepscope.analysis.readers.json_stream import Progress
from stepscope.analysis.readers.sources import ASCEND_OUTPUT
from stepscope.errors import StepscopeError, describe


def read(source: Path, on_progress: Progress) -> Trace:
    if source.is_dir():
        output = source if source.name == ASCEND_OUTPUT else source / ASCEND_OUTPUT
        return _read_ascend_result(output, on_progress)
    if source.suffix.lower() == ".csv" and source.is_file():
        return ascend_csv.read(source)
    return chrome.read(source, on_progress)


def _read_ascend_result(output: Path, on_progress: Progress) -> Trace:
    traces, failures = [], []
    for path in (output / "trace_view.json", output / "kernel_details.csv"):
        try:
            traces += [read(path, on_progress)] if path.exists() else []
        except (OSError, StepscopeError) as error:
            failures.append(f"{path.name}: {describe(error)}")
    if not traces:
        raise StepscopeError(
            "; ".join(failures)
            or 'it is not parsed yet. Capture with "analyse": true and the export type "text", '
            "or run torch_npu.profiler.profiler.analyse on it"
        )
    if len(traces) == 2:
        ascend_csv.add_shapes(*traces)
    traces[0].notes += [f"Left out: {failure}." for failure in failures]
    return traces[0]
