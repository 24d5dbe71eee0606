"""Has torch_npu parse a result, in a child process."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from stepscope.backends.ascend import folders
from stepscope.errors import StepscopeError
from stepscope.native.child_process import run_python
from stepscope.store import capture
from stepscope.store.local import local_root

_PARSE = "from torch_npu.profiler.profiler import analyse; analyse(path)"
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_ERROR = re.compile(r"\[ERROR\] (?:\[\d+\] profiler\.py: )?(.+)")


def parse(result: Path) -> str | None:
    """Returns why a part of it could not be parsed, and raises if none could."""
    if folders.is_plain(result) and folders.is_ours_alone(result):
        return _parse_in_place(result)
    folder = folders.plain_folder(local_root())
    try:
        copy = shutil.copytree(result, folder / "result_ascend_pt")
        for inner, _, _ in os.walk(copy):
            os.chmod(inner, 0o750)
        lacks = _parse_in_place(copy)
        capture.copy_folder(copy / _OUTPUT, result / _OUTPUT, lambda: None)
        return lacks
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _parse_in_place(result: Path) -> str | None:
    """torch_npu prints or logs its errors and carries on, and writes `analyse.done` either way."""
    errors = _ERROR.findall(run_python(_PARSE, result))
    if _has_events(result / _OUTPUT):
        return f"parsed only in part: {errors[0]}" if errors else None
    logs = (path.read_text(errors="replace") for path in sorted(result.glob("logs/*.log")))
    logged = [line for log in logs for line in re.findall(r"^\w*Error: .+", log, re.MULTILINE)]
    raise StepscopeError([*errors, *logged, "torch_npu wrote nothing"][0])


def _has_events(output: Path) -> bool:
    """The parser begins the timeline early, and closes its list only if all has gone well."""
    with suppress(OSError), open(output / "trace_view.json", "rb") as timeline:
        timeline.seek(-2, os.SEEK_END)
        return b"]" in timeline.read()
    return any(output.glob("kernel_details.csv")) or any(output.glob("ascend_pytorch_prof*.db"))
