"""What the self-test checks. Each opt-in gets a job of its own, which it could bring down."""

import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal, TypeVar

from msgspec import Struct

from stepscope._version import __version__
from stepscope.analysis import analyse
from stepscope.analysis.model.digest import Digest
from stepscope.classify.health import read_statuses
from stepscope.config.loader import from_data
from stepscope.control.capture import ask, wait_for_answer
from stepscope.control.launch import armed_environment
from stepscope.errors import StepscopeError, describe
from stepscope.store import capture
from stepscope.store.capture import Manifest
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.status import Status
from stepscope.util import environment
from stepscope.util.wording import duration_us

# Starts the self-test's job, asks it for windows, and reads what it notes.


T = TypeVar("T")
_WAIT_S, _WINDOW_S = 120, 300
# They would make the job a rank of the caller's own job, or decide what is under test.
_NOT_INHERITED = ("RANK", "LOCAL_", "WORLD_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_")
_NOT_INHERITED_OF_OURS = ("STEPSCOPE_STEP", "STEPSCOPE_CLOSE")


def _quiet(*_: object) -> None:
    pass


class SelftestJob:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.control = ControlFolder(folder / "control")
        self.processes: list[subprocess.Popen[bytes]] = []

    def noted(self, key: str, rank: int = 0) -> list[Any]:
        with suppress(FileNotFoundError):
            whole_lines = (self.folder / f"rank{rank}.jsonl").read_text().split("\n")[:-1]
            return [note[key] for note in map(json.loads, whole_lines) if key in note]
        return []

    def statuses(self) -> list[Status]:
        return read_statuses(self.control)[0]

    def until(self, condition: Callable[[], T | None], what: str, wait_s: float = _WAIT_S) -> T:
        deadline = time.monotonic() + wait_s
        while not (result := condition()):
            self._raise_if_failed()
            if time.monotonic() > deadline:
                raise StepscopeError(f"waited {wait_s:g} s for {what}")
            time.sleep(0.1)
        return result

    def capture(self, **window: Any) -> list[tuple[Path, capture.Manifest]]:
        """Asks for a window, and returns each rank's trace and manifest."""
        self._raise_if_failed()
        window = {"start_step": -1, "active": 3, "sample_s": 0, "detail": "full"} | window
        request = ask(self.control, window, _quiet)
        answer = wait_for_answer(
            self.control, request, from_data(window), _WINDOW_S, _quiet, _quiet
        )
        if answer.problems:
            self._raise_if_failed()
            raise StepscopeError("; ".join(answer.problems))
        traces = list(map(Path, answer.traces))
        paths = [capture.manifest_path(trace.parent, rank) for rank, trace in enumerate(traces)]
        manifests = [read_document(path, capture.VERSION, capture.Manifest) for path in paths]
        return list(zip(traces, manifests, strict=True))

    def finish(self) -> list[str]:
        """Returns a digest of the weights after each round."""
        self.until(lambda: len(self.noted("weights")) > 1, "two rounds of training")
        (self.folder / "stop").touch()
        self.until(lambda: all(each.poll() == 0 for each in self.processes), "the job to end")
        return self.noted("weights")

    def _raise_if_failed(self) -> None:
        for process in self.processes:
            if code := process.poll():
                said = (self.folder / "output").read_text(errors="replace").strip()
                last = said.rpartition("\n")[2]
                raise StepscopeError(f"the job ended with code {code}: {last[:300]}")


@contextmanager
def running(
    folder: Path, *, armed: bool = True, ranks: int = 1, planted: str | None = None
) -> Iterator[SelftestJob]:
    """Enters once every rank trains. `planted` is a case of the planted job."""
    run = SelftestJob(folder)
    run.control.create()
    environ = armed_environment(run.control) if armed else environment.unarmed(os.environ)
    dropped = _NOT_INHERITED + _NOT_INHERITED_OF_OURS
    environ = {name: value for name, value in environ.items() if not name.startswith(dropped)}
    command = [sys.executable, "-m", "stepscope.selftest.job"]
    if planted is not None:
        command[1:] = [
            shutil.copy(Path(__file__).with_name("planted_job.py"), str(folder)),
            planted,
        ]
    try:
        with open(folder / "output", "wb") as output:
            streams: dict[str, Any] = {"stdout": output, "stderr": output}
            for own in _rank_variables(ranks):
                process = subprocess.Popen(command, cwd=folder, env=environ | own, **streams)
                run.processes.append(process)
        run.until(
            lambda: run.noted("saving_us" if planted else "weights", ranks - 1), "the job to start"
        )
        if armed:
            run.until(lambda: len(run.statuses()) == ranks, "the job's status", 15)
        yield run
    finally:
        for process in run.processes:
            process.kill()
            process.wait()


def _rank_variables(ranks: int) -> list[dict[str, str]]:
    if ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


_TOLERANCE, _SAVING_TOLERANCE = 0.15, 0.25
_FAST_CLOSE = '"close": "fast" in the config, or STEPSCOPE_CLOSE=fast'
# For each check, the planted job's case and the function at fault.
_PLANTED = {
    "hidden host work": ("hidden", None),
    "starved device": ("starving", "summarise"),
    "work beside training": ("device_work", "retrieval_score"),
}


class Check(Struct):
    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str
    # For what is off by default on this device.
    turn_on: str | None = None


class SelftestResult(Struct):
    version: int
    about: dict[str, Any]
    checks: list[Check]


class _Skip(Exception):
    pass


def selftest(on_check: Callable[[Check], None]) -> SelftestResult:
    with tempfile.TemporaryDirectory(prefix="stepscope-selftest-") as folder:
        test, checks = _Selftest(Path(folder)), []
        for check in test.checks():
            private = {folder: "<folder>", str(Path.home()): "~", socket.gethostname(): "<host>"}
            for text, stand_in in private.items():
                check.detail = _without(check.detail, text, stand_in)
            checks.append(check)
            on_check(check)
    return SelftestResult(1, test.about, checks)


def _without(detail: str, text: str, stand_in: str) -> str:
    return re.sub(rf"(?<![a-zA-Z0-9]){re.escape(text)}(?![a-zA-Z0-9])", stand_in, detail)


def _checked(name: str, check: Callable[[], str], turn_on: str | None = None) -> Check:
    try:
        return Check(name, "passed", check(), turn_on)
    except _Skip as why:
        return Check(name, "skipped", str(why))
    except Exception as error:  # A bug report needs the other checks too.
        return Check(name, "failed", describe(error))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise StepscopeError(otherwise)


def _compared(ours_us: float, true_us: float) -> str:
    said = f"{duration_us(ours_us)}, against {duration_us(true_us)} by the device's clock"
    _require(abs(ours_us - true_us) <= _TOLERANCE * true_us, said)
    return said


class _Selftest:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weights = ""
        self._full: Digest | None = None
        self.about: dict[str, Any] = {
            "stepscope": __version__,
            "python": platform.python_version(),
            "machine": platform.machine(),
        }

    @property
    def _on_a_device(self) -> bool:
        return bool(self.about["device"] != "cpu")

    def checks(self) -> Iterator[Check]:
        yield (reference := _checked("unarmed job", self._unarmed))
        if reference.result == "failed":
            return
        try:
            with running(self._folder / "armed") as run:
                yield _checked("full window", partial(self._full_window, run))
                yield _checked("device time in the report", partial(self._report_time, run))
                yield _checked("light window", partial(self._light_window, run))
                yield _checked("stock close", partial(self._close, run, "stock"))
                yield _checked("same weights", partial(self._same_weights, run))
        except StepscopeError as error:
            yield Check("armed job", "failed", describe(error))
        yield _checked("fast close", self._fast_close, _FAST_CLOSE if self._on_a_device else None)
        yield _checked("device time in the watch", self._watch)
        yield _checked("two ranks", self._two_ranks)
        for name, (case, function) in _PLANTED.items():
            yield _checked(name, partial(self._verdict, case, function))

    def _unarmed(self) -> str:
        with running(self._folder / "unarmed", armed=False) as run:
            self.about |= run.noted("about")[0]
            self._weights, *later = run.finish()
        _require(set(later) == {self._weights}, "its own weights differ from round to round")
        return f"trains on {self.about['name']}, with the same weights each time"

    def _same_weights(self, run: SelftestJob) -> str:
        rounds = run.finish()
        differ = sum(weights != self._weights for weights in rounds)
        _require(not differ, f"the weights differ in {differ} of {len(rounds)} rounds")
        return f"the same weights as unarmed in all {len(rounds)} rounds"

    def _window(self, run: SelftestJob, **window: Any) -> list[tuple[Digest, Manifest]]:
        found = []
        for trace, manifest in run.capture(**window):
            (digest,) = analyse(trace).ranks
            steps = [step.step for step in digest.steps]
            wanted = list(range(manifest.first_step, manifest.first_step + 3))
            _require(steps == wanted, f"the trace has the steps {steps}, not {wanted}")
            if self._on_a_device or manifest.activities != ["CPU"]:
                _require(digest.device, "; ".join(manifest.warnings) or "no device events")
            for phase in ("forward", "backward"):
                _require(digest.phase_us(phase), f"the trace has no {phase} pass")
            found.append((digest, manifest))
        return found

    def _full_window(self, run: SelftestJob) -> str:
        ((self._full, manifest),) = self._window(run)
        self.about |= manifest.versions
        _require(self._full.has_operators, "the trace has no operators")
        return _content(self._full)

    def _light_window(self, run: SelftestJob) -> str:
        ((digest, _),) = self._window(run, detail="light")
        _require(not digest.has_operators, "the trace has operators")
        return _content(digest)

    def _report_time(self, run: SelftestJob) -> str:
        if self._full is None:
            raise _Skip("it needs the full window")
        steps, device = self._full.steps, self._full.device
        first, last = steps[0].step or 0, steps[-1].step or 0
        # The job notes a step's times only some steps later.
        noted = "stepped_us" if device is None else "passes_us"
        run.until(lambda: len(run.noted(noted)) > last, "the job's own times")
        if device is None:
            # By the job's clock, the last step also has the pause in which the window closes.
            clock, before_the_last = run.noted("stepped_us"), steps[:-1]
            true_us = (clock[last - 1] - clock[first - 1]) / len(before_the_last)
            traced_us = fmean(step.duration_us for step in before_the_last)
            return f"a step takes {_compared(traced_us, true_us)}"
        true_us = median(run.noted("passes_us")[first : last + 1])
        return f"a step computes for {_compared(device.compute_us / len(steps), true_us)}"

    def _close(self, run: SelftestJob, path: str) -> str:
        ((digest, manifest),) = self._window(run, close=path)
        if manifest.close["path"] != path:
            raise _Skip(manifest.close["reason"])
        if digest.device is not None:
            _require(digest.device.span_us < 1.2 * digest.steps_us, "it holds later steps' kernels")
        return f"training paused for {duration_us(1000 * manifest.pause_ms)}"

    def _fast_close(self) -> str:
        with running(self._folder / "fast") as run:
            said = [self._close(run, "fast") for _ in range(3)]
            self._close(run, "stock")
            return f"{said[-1]}; {self._same_weights(run)}"

    def _watch(self) -> str:
        if not self._on_a_device:
            raise _Skip("the CPU has no clock of its own")
        with running(self._folder / "watch") as run:

            def timed() -> dict[str, int] | None:
                recent = run.statuses()[0].recent
                return recent.median if recent and "device_forward_us" in recent.median else None

            times = run.until(timed, "device times", 30)
            ours_us = times["device_forward_us"] + times["device_backward_us"]
            said = _compared(ours_us, median(run.noted("passes_us")[-40:]))
            return f"{said}; {self._same_weights(run)}"

    def _two_ranks(self) -> str:
        if self._on_a_device and self.about["count"] < 2:
            raise _Skip("there is one device")
        with running(self._folder / "ranks", ranks=2) as run:
            steps = [manifest.first_step for _, manifest in self._window(run)]
            _require(len(steps) == 2 and len(set(steps)) == 1, f"the windows open at {steps}")
            rounds = run.finish()
            _require(len({*rounds, *run.noted("weights", 1)}) == 1, "a window changed the weights")
        return f"both open at step {steps[0]}, and keep their weights"

    def _verdict(self, case: str, function: str | None) -> str:
        if not self._on_a_device:
            raise _Skip("it is about a device")
        with running(self._folder / case, planted=case) as run:
            ((trace, _),) = run.capture(sample_s=3)
            findings = analyse(trace).findings
            if function is not None and findings and not findings[0].where:
                # The samples can miss a brief call, and the report then advises this.
                ((trace, _),) = run.capture(sample_s=3, with_stack=True)
                findings = analyse(trace).findings
            true_us = median(run.noted("saving_us"))
        said = findings[0].summary if findings else "no finding"
        if function is None:
            _require(not findings, f"a healthy job is blamed: {said}")
            return said
        named = [place.function for finding in findings[:1] for place in finding.where[:1]]
        _require(named == [function], f"the fault is in {function}, but the report has: {said}")
        saving_us = findings[0].saving_us or 0
        said = f"names {function}: {duration_us(saving_us)}, against a true {duration_us(true_us)}"
        _require(abs(saving_us - true_us) <= _SAVING_TOLERANCE * true_us, said)
        return said


def _content(digest: Digest) -> str:
    kernels = "" if digest.device is None else f" and {digest.device.kernels:,} kernels"
    return f"3 steps, with {digest.host_events:,} host events{kernels}"
