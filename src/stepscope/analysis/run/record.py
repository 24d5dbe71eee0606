"""All that a control folder holds of one run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.analysis import history
from stepscope.analysis.history import History, StepTable
from stepscope.analysis.run.timeline import RunTimeline
from stepscope.base.spelling import did_you_mean
from stepscope.errors import StepscopeError, describe
from stepscope.store import capture, run_log, step_log
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.ranks import named_ranks
from stepscope.store.status import Status, current, read_statuses

_MOST_RANKS = 8


@dataclass
class Record:
    control: ControlFolder
    run: str
    history: History | None = None
    tables: dict[int, StepTable] = field(default_factory=dict)
    timelines: list[RunTimeline] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def runs_in(control: ControlFolder) -> list[str]:
    """The one that wrote last comes last."""
    written: dict[str, float] = {}
    for home in control.homes:
        for folder in (step_log.FOLDER, run_log.FOLDER):
            for path in home.glob(f"{folder}/*-*-*-*.jsonl"):
                with suppress(FileNotFoundError):
                    run = "-".join(path.name.split("-")[:3])
                    written[run] = max(written.get(run, 0), path.stat().st_mtime)
    return sorted(written, key=lambda run: (written[run], run))


def of_a_capture(path: Path) -> Record | None:
    for manifest in sorted(path.glob("rank*.manifest"))[:1] if path.is_dir() else ():
        with suppress(OSError, StepscopeError):
            about = read_document(manifest, capture.VERSION, capture.Manifest)
            return read(ControlFolder(about.control), about.run)
    return None


def in_control_folder(path: Path, run: str | None = None) -> Record | None:
    """That run, or else the last."""
    runs = runs_in(control := ControlFolder(path)) if path.is_dir() else []
    statuses = read_statuses(control)[0] if runs or (path / "status").is_dir() else []
    # A job that has not stepped yet has only a status. One that trains goes before it.
    latest = sorted(current(statuses), key=lambda status: (status.step > 0, status.updated))
    runs = list(dict.fromkeys([*runs, *(status.run for status in statuses)]))
    if run is not None and run not in runs:
        raise StepscopeError(f"{path} has no run {run}.{did_you_mean(run, runs)}")
    return read(control, run or (latest[-1].run if latest else runs[-1])) if runs else None


def read(control: ControlFolder, run: str) -> Record | None:
    record = Record(control, run)
    record.history, record.tables = history.read(control, run, record.notes)
    record.statuses = [status for status in read_statuses(control)[0] if status.run == run]
    paths = run_log.paths(control).get(run, {})
    for rank in (chosen := _telling_ranks(sorted(paths), record.history)):
        try:
            if (log := run_log.read(paths[rank])).periods:
                record.timelines.append(RunTimeline(log))
        except (OSError, StepscopeError) as error:
            record.notes.append(f"The run's samples are left out: {describe(error).rstrip('.')}.")
    if len(chosen) < len(paths):
        record.notes.append(
            f"Of {len(paths)} ranks, the samples of {named_ranks(chosen)} are read."
        )
    return record if record.history or record.timelines or record.statuses else None


def _telling_ranks(ranks: Sequence[int], past: History | None) -> list[int]:
    """The first, the last, and those that wait least in backward, as one at fault does."""
    by_wait = sorted(past.ranks if past else (), key=lambda rank: rank.median_us["backward_us"])
    suspects = [past.straggler.rank] if past and past.straggler else []
    wanted = [*ranks[:1], *suspects, *ranks[-1:], *(each.rank for each in by_wait), *ranks]
    return sorted([rank for rank in dict.fromkeys(wanted) if rank in ranks][:_MOST_RANKS])
