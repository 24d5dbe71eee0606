"""Sends a job's curves and report to a run of MLflow's or of Weights & Biases'."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import numpy as np
from msgspec import Struct

from stepscope.analysis.report import Report
from stepscope.errors import StepscopeError
from stepscope.fleet.jobs import FoundJob
from stepscope.report.exports import require
from stepscope.report.markdown import markdown
from stepscope.report.page import page
from stepscope.report.verdicts import headline_of
from stepscope.store import step_log, step_sources
from stepscope.store.control import ControlFolder
from stepscope.store.files import encode_document, read_document, write_atomically
from stepscope.store.numerics import SERIES
from stepscope.util.wording import shortened

# Decides what a tracker has yet to get of a job.


PREFIX = "stepscope"
# Of each line of the step log, which holds a few seconds. Quicker steps are summed up.
_MOST_POINTS = 20
_REPORT_EVERY_S = 60.0
# By the run and the kind of line, the last step that has been sent.
Progress = dict[str, int]


class Point(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Tracker(Protocol):
    # While it is, the job may write to the run too.
    job_is_alive: bool

    def progress(self) -> Progress: ...

    def send_points(self, points: list[Point], progress: Progress) -> bool:
        """Returns False if they must wait."""

    def send_report(self, report: Report) -> None: ...

    def close(self) -> None: ...


class TrackerExport:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._progress = tracker.progress()
        self._readers: dict[str, step_log.StepLogReader] = {}
        self._unsent: list[Point] = []
        self._reported: tuple[float, object] = -np.inf, None

    @property
    def is_complete(self) -> bool:
        return not self._unsent

    def update(self, job: FoundJob, *, is_last: bool) -> None:
        """Sends what is new. The figures are those of the job's first rank."""
        lead, self.tracker.job_is_alive = job.lead, job.is_alive
        offset = 0 if lead.global_step is None else lead.global_step - lead.step
        reader = self._readers.setdefault(lead.run, step_log.StepLogReader(job.control, lead.run))
        for line in reader.new_lines():
            if line["rank"] == lead.rank and (columns := _columns(line)):
                self._add(f"{lead.run} {line['kind']}", _points(line, columns), offset)
        news = job.health, job.not_finite is None
        is_due = time.monotonic() > self._reported[0] + _REPORT_EVERY_S or news != self._reported[1]
        report = job.analyse() if is_due or is_last else None
        if report is not None:
            self._add(f"{lead.run} report", iter([_of_the_report(report, lead.step)]), offset)
        if self._unsent and self.tracker.send_points(self._unsent, self._progress):
            self._unsent = []
        if report is not None:
            self.tracker.send_report(report)
            self._reported = time.monotonic(), news

    def _add(self, key: str, points: Iterator[Point], offset: int) -> None:
        for point in points:
            if point.step > self._progress.get(key, -1):
                self._progress[key] = point.step
                self._unsent.append(point._replace(step=point.step + offset))


def _columns(line: step_log.Line) -> dict[str, tuple[str, float]]:
    """Gives the tracker's name for each, and the factor."""
    if line["kind"] == "steps":
        return {c: (f"host_ms/{c.removesuffix('_us')}", 1e-3) for c in step_log.TIMES}
    if line["kind"] == "device_steps":
        return {f"{p}_us": (f"device_ms/{p}", 1e-3) for p in step_sources.DEVICE_PHASES}
    return {n: (n, 1) for n in SERIES if n in line} if line["kind"] == "values" else {}


def _points(line: step_log.Line, columns: dict[str, tuple[str, float]]) -> Iterator[Point]:
    count = len(line["step"])
    for places in np.array_split(np.arange(count), min(count, _MOST_POINTS)):
        values = {}
        for column, (name, factor) in columns.items():
            if read := [float(v) for at in places if (v := line[column][at]) is not None]:
                values[f"{PREFIX}/{name}"] = factor * sum(read) / len(read)
        yield Point(line["step"][places[-1]], line["time"], values)


def _of_the_report(report: Report, step: int) -> Point:
    rate = report.throughput
    values = {
        "findings": len(report.findings),
        "samples_per_s": rate.samples_per_s if rate else None,
        "tokens_per_s": rate.tokens_per_s if rate else None,
    }
    known = {f"{PREFIX}/{name}": float(v) for name, v in values.items() if v is not None}
    return Point(step, time.time(), known)


# The limits of MLflow's REST interface, and how many runs' progress fits into a tag.
_MOST_METRICS, _LONGEST_TAG, _MOST_KEYS = 1000, 5000, 64
_PROGRESS, _FINDING = f"{PREFIX}.sent", f"{PREFIX}.finding."


class MlflowRun:
    """A run of MLflow's. How far the export has come is a tag of the run itself."""

    job_is_alive = True

    def __init__(self, run: str) -> None:
        # By default its client tries a server that is down for minutes, with no word.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = require("mlflow", "mlflow-skinny")
        # The address of a run's page ends in its id.
        self._id = run.strip().rstrip("/").rpartition("/")[2]
        with self._naming_errors():
            self._client = self._mlflow.MlflowClient()
            self._tags: dict[str, str] = dict(self._client.get_run(self._id).data.tags)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.exceptions.MlflowException as error:
            raise StepscopeError(
                f"MLflow's run {self._id}: {shortened(error.message, 300).rstrip('.')}. "
                "MLFLOW_TRACKING_URI names the server."
            ) from None

    def progress(self) -> Progress:
        return dict(json.loads(self._tags.get(_PROGRESS, "{}")))

    def send_points(self, points: list[Point], progress: Progress) -> bool:
        """Sends the points, and notes how far the export has come.

        MLflow keeps one of two equal rows, so a send that is cut off may be repeated.
        """
        metric = self._mlflow.entities.Metric
        metrics = [
            metric(name, value, int(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        with self._naming_errors():
            for start in range(0, len(metrics), _MOST_METRICS):
                self._client.log_batch(self._id, metrics[start : start + _MOST_METRICS])
            newest = dict(sorted(progress.items())[-_MOST_KEYS:])
            self._client.set_tag(self._id, _PROGRESS, json.dumps(newest))
        return True

    def send_report(self, report: Report) -> None:
        tags = {
            f"{_FINDING}{number}": shortened(f"{each.kind}: {headline_of(each)}", _LONGEST_TAG)
            for number, each in enumerate(report.findings, 1)
        }
        with self._naming_errors():
            for name in [n for n in self._tags if n.startswith(_FINDING) and n not in tags]:
                self._client.delete_tag(self._id, name)
                del self._tags[name]
            for name, text in tags.items():
                self._client.set_tag(self._id, name, text)
                self._tags[name] = text
            self._client.log_text(self._id, markdown(report), f"{PREFIX}/report.md")
            self._client.log_text(self._id, page(report).decode(), f"{PREFIX}/report.html")

    def close(self) -> None:
        pass


VERSION = 1
_STEP = f"{PREFIX}/step"
_ENDED = ("finished", "failed", "crashed", "killed")
# The run keeps the job's own machine, code and output, and gets none of ours.
_AS_A_GUEST = {
    "x_primary": False,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "console": "off",
    "quiet": True,
}


class Sent(Struct):
    version: int
    progress: Progress


class WandbRun:
    """A run of Weights & Biases'.

    A second writer of a live run's history overwrites the job's own rows, unless the job has opened
    the run in shared mode. So any other live run gets only files, and its curves once it has ended.
    """

    job_is_alive = True

    def __init__(self, run: str, control: ControlFolder) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = require("wandb", "wandb")
        parts = [part for part in urlsplit(run.strip()).path.split("/") if part]
        parts = parts[:2] + parts[3:4] if parts[2:3] == ["runs"] and parts[3:] else parts
        if not 0 < len(parts) <= 3:
            raise StepscopeError(f"{run} is no run of W&B's. Expected ENTITY/PROJECT/ID.")
        self._names = dict(zip(("id", "project", "entity"), parts[::-1], strict=False))
        self._path, self._mode = "/".join(parts), os.environ.get("WANDB_MODE", "online")
        digest = hashlib.sha256(parts[-1].encode(errors="replace")).hexdigest()[:16]
        self._records = [home / "exports" / f"wandb-{digest}.json" for home in control.homes]
        self._files = Path(tempfile.mkdtemp(prefix="stepscope-wandb-"))
        self._run: Any = None
        self._exit_code = 0

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._wandb.Error, ValueError) as error:
            raise StepscopeError(f"W&B's run {self._path}: {shortened(str(error), 300)}") from None

    def progress(self) -> Progress:
        found: Progress = {}
        for path in self._records:
            with suppress(FileNotFoundError):
                for key, step in read_document(path, VERSION, Sent).progress.items():
                    found[key] = max(step, found.get(key, step))
        return found

    def _opened(self) -> Any:
        """Gives None while the job itself writes the run's history."""
        if self._run is not None:
            return self._run
        options: dict[str, Any] = dict(self._names)
        if self._mode == "online":
            # W&B also takes a job for crashed that has only lost its network for a while.
            state = self._wandb.Api().run(self._path).state
            if state not in _ENDED or self.job_is_alive:
                return None
            options["resume"], self._exit_code = "must", int(state != "finished")
        settings = self._wandb.Settings(
            **_AS_A_GUEST, x_label=PREFIX, x_update_finish_state=self._mode == "online"
        )
        self._run = self._wandb.init(**options, settings=settings)
        self._run.define_metric(f"{PREFIX}/*", step_metric=_STEP)
        return self._run

    def send_points(self, points: list[Point], progress: Progress) -> bool:
        with self._naming_errors():
            if (run := self._opened()) is None:
                return False
            for point in points:
                run.log({_STEP: point.step, **point.values})
        for path in self._records:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, encode_document(Sent(VERSION, progress)))
                break
        return True

    def send_report(self, report: Report) -> None:
        (folder := self._files / PREFIX).mkdir(exist_ok=True)
        write_atomically(folder / "report.html", page(report))
        write_atomically(folder / "report.md", markdown(report).encode())
        with self._naming_errors():
            if (run := self._opened()) is None:
                live = self._wandb.Api().run(self._path)
                for path in folder.iterdir():
                    live.upload_file(str(path), root=str(self._files))
                return
            found = [f"{each.kind}: {headline_of(each)}" for each in report.findings]
            run.summary[f"{PREFIX}/summaries"] = found
            (Path(run.dir) / PREFIX).mkdir(exist_ok=True)
            for path in folder.iterdir():
                write_atomically(kept := Path(run.dir, PREFIX, path.name), path.read_bytes())
                run.save(str(kept), base_path=run.dir, policy="now")

    def close(self) -> None:
        if self._run is not None:
            self._run.finish(self._exit_code)
        shutil.rmtree(self._files, ignore_errors=True)
