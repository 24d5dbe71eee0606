"""From local disk to the capture folder, off the training thread."""

import os
import sys
import time
from pathlib import Path
from time import monotonic
from typing import Any

from stepscope._version import __version__
from stepscope.config.model import Choice, Config
from stepscope.errors import StepscopeError, describe
from stepscope.job.backends.backend import Backend, Export, PartlyParsed
from stepscope.job.capture.collectors import Collectors
from stepscope.job.capture.state_machine import Prepare, Stop
from stepscope.job.native.child_process import run_program
from stepscope.job.step_counter import meter
from stepscope.job.step_selection import selection
from stepscope.protocol.context import Context
from stepscope.protocol.identity import distributed_info
from stepscope.protocol.shared_memory import Word
from stepscope.store import capture
from stepscope.util.guard import guarded


def _postprocess(backend: Backend, trace: Path, config: Config) -> str | None:
    """Does what `"analyse": true` asks for with a saved trace.

    Returns what the result lacks, if it could be parsed only in part.
    """
    try:
        is_readable, lacks = backend.postprocess(trace, config), None
    except PartlyParsed as error:
        is_readable, lacks = True, str(error)
    if is_readable:
        run_program("stepscope.analysis.digests", trace)
    return lacks


STALLED_AFTER_S = 10.0


class Delivery:
    def __init__(
        self, opening: Prepare, context: Context, backend: Backend, collectors: Collectors
    ) -> None:
        self._opening = opening
        self._request = opening.request
        self._config = opening.request.config
        self._context = context
        self._started = time.time()
        # Asked now, since the job may destroy its process groups before we write.
        self._distributed = distributed_info(context.identity)
        self._progress_at: float | None = None
        self._trace = Path()
        self._written: tuple[Path, capture.Manifest] | None = None
        self._message = ""
        self._flaw: str | None = None
        self.capture = capture.capture_name(context.run, opening.planned)
        self._backend = backend
        self._collectors = collectors
        self.prof_dir = context.prof_dir(self._config)
        self.first_step = opening.step
        self.pause_s = 0.0
        self._usual_step_s = meter.words[Word.USUAL_STEP_S] or None
        self.keeps_staging = False
        self.reported = False

    def stalled(self) -> str | None:
        """Says why we should stop waiting for this delivery, if so. Any thread may ask."""
        since = self._progress_at
        if since is None or monotonic() - since < STALLED_AFTER_S:
            return None
        return f"{self.prof_dir} does not answer. Until it does, the trace is at {self._trace}"

    def _progress(self) -> None:
        self._progress_at = monotonic()

    def copy(self, export: Export, choice: Choice, stop: Stop) -> None:
        self._trace = export.path
        try:
            self._trace = self._copy_to(self.prof_dir, export, choice, stop)
        except (OSError, StepscopeError) as error:
            kept = self._keep_locally(export, choice, stop)
            raise StepscopeError(
                f"cannot write to {self.prof_dir} ({describe(error)}). The trace is kept at {kept}"
            ) from None
        finally:
            self._progress_at = None
            for warning in (*export.warnings, *self._collectors.warnings):
                self._context.event_log.warn(warning)
        last = self.first_step + stop.recorded - 1
        steps = (
            f"steps {self.first_step}-{last}" if stop.recorded > 1 else f"step {self.first_step}"
        )
        flaws = [f"partial: {stop.reason}"] if stop.reason else []
        if self._opening.step != self._opening.planned:
            flaws.append(f"late: planned for step {self._opening.planned}")
        flaws += filter(None, [export.flaw])
        self._flaw = "; ".join(flaws) or None
        self._message = f"saved {steps} to {self._trace}" + (f" ({self._flaw})" if flaws else "")

    def report_going_on(self) -> None:
        """Leaves the outcome that stands if the job is killed before the final one."""
        self._context.event_log.outcome(
            self._request.id,
            "opened",
            self._message,
            capture=self.capture,
            trace=str(self._trace),
            flaw=self._flaw_and("partial: the sampling after the window has not finished"),
        )

    def save_again(self) -> None:
        """Replaces the files of the collectors that went on, and the manifest."""
        assert self._written is not None
        path, manifest = self._written
        self._progress()
        manifest.files |= self._collectors.save(path.with_suffix(""), again=True)
        for warning in self._collectors.warnings:
            if warning not in manifest.warnings:
                manifest.warnings.append(warning)
                self._context.event_log.warn(warning)
        try:
            capture.write_manifest(path, manifest, replace=True)
        except OSError as error:
            why = f"partial: the samples after the window could not be added: {describe(error)}"
            self._flaw, self._message = self._flaw_and(why), f"{self._message} ({why})"
        finally:
            self._progress_at = None

    def _flaw_and(self, another: str) -> str:
        return "; ".join(filter(None, [self._flaw, another]))

    def _keep_locally(self, export: Export, choice: Choice, stop: Stop) -> Path:
        try:
            return self._copy_to(self._context.control.local_root / "kept", export, choice, stop)
        except (OSError, StepscopeError):
            self.keeps_staging = True
            return export.path

    def why_unwritable(self) -> str | None:
        """Checks the folder for a series, whose later windows nobody else checks."""
        if self._config.window_count == 1:
            return None
        self._progress()
        try:
            capture.check_writable(
                self.prof_dir, self._config.disk_cap_mb, self._context.control.access
            )
        except (OSError, StepscopeError) as error:
            return f"cannot write to {self.prof_dir}: {describe(error)}"
        finally:
            self._progress_at = None
        return None

    def analyse_and_report(self) -> None:
        if self._config.async_mode:
            self._report()
        if self._config.analyse:
            if (parser := self._backend.parser) and not self.reported:
                message = f"{parser} is parsing the result, which can take minutes"
                self._context.event_log.outcome(self._request.id, "delayed", message)
            with guarded(self._analysis_failed):
                if lacks := _postprocess(self._backend, self._trace, self._config):
                    self._context.event_log.warn(lacks)
                    self._flaw = self._flaw or lacks
        if not self.reported:
            self._report()

    def _analysis_failed(self, why: str) -> None:
        self._context.event_log.warn(f"the analysis failed: {why}")
        if self._backend.parser:
            self._flaw = self._flaw_and(f"not parsed: {why}")

    def give_up(self, why: str) -> None:
        """Gives the delivery up, at exit.

        A trace that waited only for its analysis is saved all the same.
        """
        if not self._message:
            self.report_failure(f"the window is not finished: {why}")
            return
        if self._config.analyse:
            self._analysis_failed(why)
        self._report()

    def _report(self) -> None:
        self.reported = True
        self._context.event_log.outcome(
            self._request.id,
            "saved",
            self._message,
            loud=True,
            capture=self.capture,
            trace=str(self._trace),
            flaw=self._flaw,
        )

    def report_failure(self, why: str) -> None:
        self.reported = True
        self._context.event_log.outcome(self._request.id, "failed", why, capture=self.capture)

    def _copy_to(self, prof_dir: Path, export: Export, choice: Choice, stop: Stop) -> Path:
        self._progress()
        rank = self._context.identity.rank
        name = self.capture
        if self._request.file_name is not None:
            trace = prof_dir / self._request.file_name
            manifest_path = capture.claim_name(trace)
        else:
            folder = capture.claim_folder(prof_dir, name, rank, self._context.control.access)
            suffix = ".pt.trace.json.gz" if self._config.gzip else ".pt.trace.json"
            ending = f"_{export.path.name}" if export.path.is_dir() else suffix
            name, trace = folder.name, folder / f"rank{rank}{ending}"
            manifest_path = capture.manifest_path(folder, rank)
        if export.path.is_dir():
            capture.copy_folder(export.path, trace, self._progress)
            for sibling in export.siblings:
                ending = sibling.name.removeprefix(export.path.name)
                capture.copy_folder(sibling, Path(f"{trace}{ending}"), self._progress)
        else:
            capture.copy_trace(export.path, trace, self._header(stop), self._progress)
        files = self._collectors.save(manifest_path.with_suffix(""))
        manifest = self._manifest(name, trace, files, export, choice, stop)
        capture.write_manifest(manifest_path, manifest)
        self._written = manifest_path, manifest
        return trace

    def _header(self, stop: Stop) -> dict[str, Any]:
        ours = {
            "version": capture.VERSION,
            "detail": self._config.detail,
            "usual_step_s": self._usual_step_s,
            **self._collectors.trace_header(),
            "first_step": self.first_step,
            "steps": stop.recorded,
            "partial": stop.reason is not None,
        }
        switches = {name: 1 for name, on in self._config.switches.items() if on}
        # HolisticTraceAnalysis takes the first "rank" in the file for the trace's.
        return {
            "distributedInfo": self._distributed,
            "stepscope": ours,
            **switches,
            **self._config.metadata,
        }

    def _manifest(
        self,
        name: str,
        trace: Path,
        files: dict[str, list[str]],
        export: Export,
        choice: Choice,
        stop: Stop,
    ) -> capture.Manifest:
        identity = self._context.identity
        versions: dict[str, str] = {
            package: str(getattr(sys.modules[package], "__version__", ""))
            for package in self._backend.packages
            if package in sys.modules
        }
        return capture.Manifest(
            version=capture.VERSION,
            capture=name,
            request=self._request.id,
            origin=self._request.origin,
            trigger=self._request.trigger,
            control=str(self._context.control.path),
            config=self._config.given,
            job=identity.job,
            run=self._context.run,
            host=identity.host,
            pid=os.getpid(),
            rank=identity.rank,
            world_size=identity.world_size,
            planned_step=self._opening.planned,
            first_step=self.first_step,
            first_global_step=selection.global_step(self.first_step),
            steps=stop.recorded,
            late=self._opening.step != self._opening.planned,
            partial=stop.reason is not None,
            reason=stop.reason,
            started=self._started,
            backend=choice.profiler,
            activities=list(choice.activities),
            close=choice.close,
            pause_ms=round(self.pause_s * 1e3, 3),
            trace=trace.name,
            cprofile=files.get("cprofile", [None])[0],
            files=files,
            warnings=[*choice.notes, *export.warnings, *self._collectors.warnings],
            versions={"stepscope": __version__, **versions},
        )
