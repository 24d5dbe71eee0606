"""Has torch_npu parse a result, in a child process."""

import os
import re
import shutil
from pathlib import Path

from stepscope.backends.ascend import folders
from stepscope.errors import StepscopeError
from stepscope.native.child_process import run_python
from stepscope.store import capture
from stepscope.store.local import local_root

_PARSE = "from torch_npu.profiler.profiler import analyse; analyse(path)"
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_ERROR = re.compile(r"\[ERROR\] (?:\[\d+\] profiler\.py: )?(.+)")


def parse(result: Path) -> None:
    if folders.is_plain(result) and folders.is_ours_alone(result):
        _parse_in_place(result)
        return
    folder = folders.plain_folder(local_root())
    try:
        copy = shutil.copytree(result, folder / "result_ascend_pt")
        for inner, _, _ in os.walk(copy):
            os.chmod(inner, 0o750)
        _parse_in_place(copy)
        capture.copy_folder(copy / _OUTPUT, result / _OUTPUT, lambda: None)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _parse_in_place(result: Path) -> None:
    """torch_npu prints or logs its errors and carries on, and writes `analyse.done` either way."""
    said = run_python(_PARSE, result)
    errors = _ERROR.findall(said)
    if errors or not any(path.suffix != ".done" for path in result.glob(f"{_OUTPUT}/*")):
        logs = (path.read_text(errors="replace") for path in sorted(result.glob("logs/*.log")))
        logged = [line for log in logs for line in re.findall(r"^\w*Error: .+", log, re.MULTILINE)]
        raise StepscopeError([*errors, *logged, "torch_npu wrote nothing"][0])
