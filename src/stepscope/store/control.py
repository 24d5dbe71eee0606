"""The control folder: the config that the user writes, and the logs and status that we write."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.errors import StepscopeError, describe
from stepscope.store import capture
from stepscope.store.files import (
    Access,
    access_to,
    encode_document,
    local_root,
    make_private,
    read_document,
    write_atomically,
)

if TYPE_CHECKING:
    from stepscope.store.status import Status


CONFIG_NAME = "profiler_config.json"
# After a run's name, in `status/nodes` and `roles`: the last workers that have ended.
ENDED = "-ended.json"
OUR_FOLDERS = ("alerts", "attach", "log", "roles", "samples", "stacks", "status", "steps")
RUN_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
# What follows the name of a run, by folder.
_OF_A_RUN = {
    "alerts": r"-[0-9a-f]+-\w+-\d+\.(json|delivered|claim\d+)",
    "log": r"-.*-\d+\.log(\.1)?",
    "roles": r"-ended\.json",
    "samples": r"-rank\d+\.jsonl",
    "stacks": r"-rank\d+\.(\w+\.json|frozen\.txt|oom\.pickle)",
    "steps": r"-.*-\d+\.jsonl(\.1)?",
    "status": r"-.*-\d+(\.starting)?\.json",
    "status/nodes": r"-\w+(\.relayed)?\.json",
}
_SERVED = "status/served"
_SERVED_VERSION = 1


@dataclass
class _Served:
    version: int
    request: str
    run: str


class ControlFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(path))
        self.config = self.path / CONFIG_NAME
        # `capture` writes this instead, while the config asks for a series.
        self.single_capture = self.path / "capture_request.json"
        self.local_root = local_root()
        # Takes the logs and status while the folder cannot, as a ConfigMap never can.
        name = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]
        self.fallback = self.local_root / f"control-{name}"
        self._access: Access | None = None

    @property
    def access(self) -> Access:
        """Returns the folder's permissions.

        It is read once, since the folder may stop answering.
        """
        self._access = self._access or access_to(self.path)
        return self._access

    @property
    def homes(self) -> tuple[Path, Path]:
        return self.path, self.fallback

    def files_in(self, folder: str) -> list[os.DirEntry[str]]:
        """Lists that folder of both homes, with no system call for each of its many files."""
        found = []
        for home in self.homes:
            with suppress(OSError), os.scandir(home / folder) as entries:
                found += [entry for entry in entries if entry.is_file()]
        return found

    def make_fallback(self, part: str) -> Path:
        return make_private(self.fallback / part, self.local_root)

    def create(self) -> None:
        if self.path.parent == self.local_root:
            make_private(self.path, self.local_root)
        try:
            # A status holds the text of the job's exceptions, and redaction may miss a secret.
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except FileExistsError:
            hint = " Name the folder that holds it." if self.path.suffix == ".json" else ""
            raise StepscopeError(f"{self.path} is not a folder.{hint}") from None

    def served_by(self, request_id: str) -> str | None:
        """Returns the run that has served this saving of the config, if any."""
        for home in self.homes:
            with suppress(OSError, StepscopeError):
                served = read_document(home / _SERVED, _SERVED_VERSION, _Served)
                if served.request == request_id:
                    return served.run
        return None


def files_of_job(
    control: ControlFolder, runs: set[str], job: "Sequence[Status]", *, with_statuses: bool = False
) -> dict[str, Path]:
    """Lists a job's files, by their names in the control folder."""
    runs = runs | {run for status in job for run in (status.run, status.files_run)}
    runs |= {status.kept_with for status in job if status.kept_with}
    found = {}
    for folder, ending in _OF_A_RUN.items():
        for entry in (
            control.files_in(folder) if with_statuses or not folder.startswith("status") else []
        ):
            run = RUN_NAME.match(entry.name)
            if run and run[0] in runs and re.fullmatch(ending, entry.name[run.end() :]):
                found[f"{folder}/{entry.name}"] = Path(entry.path)
    for status in job:
        process = f"{status.host}-{status.pid}"
        logs = (f"log/{process}.log", f"roles/{status.process}.jsonl")
        names = [f"{log}{ending}" for log in logs for ending in ("", ".1")]
        if with_statuses:
            names += [f"status/{process}{kind}.json" for kind in ("", ".starting")]
        paths = (
            (name, home / name)
            for name in (names if "/" not in process else [])
            for home in control.homes
        )
        found |= {name: path for name, path in paths if path.is_file()}
    return found


def mark_served(home: Path, request_id: str, run: str) -> None:
    write_atomically(home / _SERVED, encode_document(_Served(_SERVED_VERSION, request_id, run)))


DEEPEST = 6


def control_folders(root: Path, unreadable: list[tuple[Path, str]]) -> Iterator[Path]:
    """Finds the control folders below a folder.

    Links are followed only at the top, and captures are not entered.
    """

    def note(error: OSError) -> None:
        unreadable.append((Path(error.filename), error.strerror or describe(error)))

    for where, folders, files in os.walk(root, onerror=note):
        is_ours = CONFIG_NAME in files or ("status" in folders and not _is_foreign(where))
        if is_ours:
            yield Path(where)
        is_deep = where.count(os.sep) - str(root).count(os.sep) >= DEEPEST
        folders[:] = sorted(
            name
            for name in ([] if is_deep else folders)
            if not (name[0] == "." or capture.CAPTURE_NAME.fullmatch(name))
            and not (is_ours and name in OUR_FOLDERS)
        )


def _is_foreign(folder: str) -> bool:
    # Another program may have a folder that is called `status`.
    with suppress(OSError):
        names = os.listdir(f"{folder}/status")
        return not any(name.rpartition("-")[2].partition(".")[0].isdecimal() for name in names)
    return False
