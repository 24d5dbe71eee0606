"""One dump file to its .npy files, by the CANN toolkit's own converter."""

import csv
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from stepscope.base.environment import unarmed
from stepscope.dump.saving import Outcome, read_only_file
from stepscope.dump.sources import MAPPING, Source
from stepscope.errors import StepscopeError, describe

SETTING = "ASCEND_TOOLKIT_PATH"
_STANDARD_PLACE = "/usr/local/Ascend"
_USUAL_FOLDERS = ("ascend-toolkit/latest/tools/operator_cmp/compare", "tools/operator_cmp/compare")
_RESULT = re.compile(r"\.(input|output)\.(\d+)\.(\w+)\.npy$")
_FAILURE = re.compile(r"Failed to (?:convert format|parse the data) (?:for|of) ((?:in|out)put:\d+)")


def find_converter() -> Path:
    root = Path(os.environ.get(SETTING, "").strip() or _STANDARD_PLACE).expanduser().absolute()
    for pattern in (*_USUAL_FOLDERS, "**"):
        for found in sorted(root.glob(f"{pattern}/msaccucmp.py*")):
            if found.suffix in (".py", ".pyc"):
                return found
    raise StepscopeError(
        f"there is no msaccucmp.py under {root}. Set {SETTING} to the CANN toolkit's folder, "
        "or use the native engine, which needs none."
    )


def convert_file(converter: Path, folder: Path, target: str, source: Source) -> Outcome:
    outcome = Outcome([], {}, [])
    wanted = [] if target == "raw" else ["-f", "NCHW" if target == "auto" else target]
    try:
        with tempfile.TemporaryDirectory(prefix=".cann-", dir=folder) as scratch:
            arguments = ["convert", "-d", source.path, "-out", scratch, "-t", "msnpy", *wanted]
            done = subprocess.run(
                [sys.executable, converter, *map(str, arguments)],
                env=unarmed(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=False,
            )
            layouts = _collect(Path(scratch), folder, source.stem, outcome)
    except OSError as error:
        outcome.failures[""] = describe(error)
        return outcome
    said = done.stdout.decode(errors="replace").strip()
    labels = _FAILURE.findall(said)
    # It counts it a failure that an ND tensor cannot become NCHW.
    outcome.failures.update(
        (label, "msaccucmp could not convert it") for label in labels if layouts.get(label) != "ND"
    )
    if done.returncode and not labels:
        errors = [line for line in said.splitlines() if "ERROR" in line] or said.splitlines()[-1:]
        outcome.failures[""] = (
            f"msaccucmp ended with code {done.returncode}. {' '.join(errors[:1])}"
        )
    return outcome


def _collect(scratch: Path, folder: Path, stem: str, outcome: Outcome) -> dict[str, str]:
    """Gives its files our names. Returns the layout of each tensor."""
    true_names, layouts = {}, {}
    with suppress(FileNotFoundError), open(scratch / MAPPING, errors="replace") as mapping:
        true_names = {row[0]: row[-1] for row in csv.reader(mapping) if row}
    for path in sorted(scratch.glob("*.npy")):
        if match := _RESULT.search(true_names.get(path.name, path.name)):
            with open(path, "rb") as theirs, read_only_file(folder / (stem + match[0])) as ours:
                shutil.copyfileobj(theirs, ours)
            outcome.written.append(stem + match[0])
            layouts[f"{match[1]}:{match[2]}"] = match[3]
    return layouts
