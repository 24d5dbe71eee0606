"""The watch's figures for Prometheus and TensorBoard, written by the CLI and never by the job."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepscope.analysis.model.finding import Finding
from stepscope.report.exports import require
from stepscope.report.jobs import Job
from stepscope.report.markdown import finding_markdown
from stepscope.report.top import by_run, evidence_of
from stepscope.store import step_log
from stepscope.store.control import ControlFolder
from stepscope.store.numerics import SERIES
from stepscope.store.status import GONE, PAUSES, TROUBLE, Status
from stepscope.util.stderr import as_unicode

_GAUGES = {
    "up": ("Whether the rank is running, and is not stalled.", ()),
    "step": ("Steps finished.", ()),
    "step_seconds": ("Median time of the last steps, whole (wall) and by part.", ("part",)),
    "memory_bytes": ("Memory in use.", ("place",)),
    "loss": ("What the last step passed to backward, without a loss scale.", ()),
    "grad_norm": ("The last gradient norm, of a job that clips.", ()),
    "scale": ("The last loss scale.", ()),
    "learning_rate": ("Of the first group of the optimizer that counts the steps.", ()),
    "skipped_steps": ("Steps in which the loss scale fell.", ()),
    "straggler_delay_seconds": ("How long the others wait for this rank in a step.", ("phase",)),
}
_HEALTH, _NEEDY = "1 for the health that the job has.", "Whether someone should look at the job."
_HEALTHS = ("starting", "training", *PAUSES, *TROUBLE, "finished")


def write_jobs(jobs: list[Job], path: Path) -> None:
    write_prometheus([], jobs, path)


def write_prometheus(statuses: list[Status], jobs: list[Job], path: Path) -> None:
    """Writes the file that node_exporter's text-file collector reads."""
    client = require("prometheus_client", "prometheus-client")
    registry = client.CollectorRegistry()
    gauges = {
        name: client.Gauge(f"stepscope_{name}", text, ("run", "rank", *labels), registry=registry)
        for name, (text, labels) in _GAUGES.items()
    }
    names = ("name", "path", "run")
    health = client.Gauge("stepscope_job_health", _HEALTH, (*names, "health"), registry=registry)
    needy = client.Gauge("stepscope_job_needs_attention", _NEEDY, names, registry=registry)
    for job in jobs:
        labels = [as_unicode(text) for text in (job.name, job.path, job.run or "")]
        needy.labels(*labels).set(job.needs_attention)
        for state in dict.fromkeys([*_HEALTHS, job.health]):
            health.labels(*labels, state).set(state == job.health)
    for status in statuses:
        who = status.run, status.rank
        gauges["up"].labels(*who).set(status.state not in GONE and status.health != "stalled")
        gauges["step"].labels(*who).set(status.step)
        for name, value in status.values.last.items() if status.values else ():
            gauges[name].labels(*who).set(float(value))
        if status.values and "scale" in status.values.last:
            gauges["skipped_steps"].labels(*who).set(status.values.skips)
        if recent := status.recent:
            for column, us in recent.median.items():
                gauges["step_seconds"].labels(*who, column.removesuffix("_us")).set(us / 1e6)
            for place, used in (("host", recent.host_bytes), ("device", recent.device_bytes)):
                if used is not None:
                    gauges["memory_bytes"].labels(*who, place).set(used)
    for run, ranks in by_run(statuses).items():
        if slow := evidence_of(ranks).straggler:
            gauges["straggler_delay_seconds"].labels(run, slow.rank, slow.phase).set(
                slow.delay_us / 1e6
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    client.write_to_textfile(str(path), registry)


class TensorBoard:
    """Writes every step of the step log, as one TensorBoard run for each rank."""

    def __init__(self, control: ControlFolder, folder: Path) -> None:
        self._records = require("tensorboard.summary.writer.record_writer", "tensorboard")
        self._event = require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        self._control, self._folder = control, folder
        self._readers: dict[str, step_log.StepLogReader] = {}
        self._told: dict[str, object] = {}
        self._begun: set[Path] = set()

    def update(self, runs: list[str]) -> None:
        for run in runs:
            reader = self._readers.setdefault(run, step_log.StepLogReader(self._control, run))
            for line in reader.new_lines():
                if line["kind"] in ("steps", "values"):
                    self._write(self._folder / run / f"rank{line['rank']}", self._events(line))

    def tell(self, run: str, step: int, findings: Sequence[Finding]) -> None:
        """Writes the findings as text, whenever they are other ones than before."""
        news = [(each.kind, each.where) for each in findings]
        if news == self._told.get(run):
            return
        self._told[run] = news
        event = self._event(wall_time=time.time(), step=step)
        value = event.summary.value.add(tag="findings")
        value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", "DT_STRING"
        text = "\n\n".join(map(finding_markdown, findings)) or "No finding."
        value.tensor.string_val.append(text.encode(errors="replace"))
        self._write(self._folder / run / "report", [event])

    def _write(self, folder: Path, events: list[Any]) -> None:
        # One fixed name, written anew by each command, so that no step appears twice.
        path = folder / "events.out.tfevents.0.stepscope"
        if fresh := path not in self._begun:
            self._begun.add(path)
            folder.mkdir(parents=True, exist_ok=True)
            events.insert(
                0, self._event(wall_time=events[0].wall_time, file_version="brain.Event:2")
            )
        with open(path, "wb" if fresh else "ab") as file:
            writer = self._records.RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())

    def _events(self, line: step_log.Line) -> list[Any]:
        events = [self._event(wall_time=line["time"], step=step) for step in line["step"]]
        if line["kind"] == "values":
            for name in SERIES:
                for event, value in zip(events, line.get(name, ()), strict=False):
                    if value is not None:
                        event.summary.value.add(tag=f"values/{name}", simple_value=float(value))
            return events
        for column in step_log.TIMES:
            tag = f"step_ms/{column.removesuffix('_us')}"
            for event, us in zip(events, line[column], strict=True):
                event.summary.value.add(tag=tag, simple_value=us / 1e3)
        for place in ("host", "device"):
            if (used := line.get(f"{place}_bytes")) is not None:
                events[-1].summary.value.add(tag=f"memory_mib/{place}", simple_value=used / 2**20)
        return events
