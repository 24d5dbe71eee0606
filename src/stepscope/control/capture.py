"""Ask a running job for a window, and wait for its answer."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepscope.classify.health import read_statuses
from stepscope.config import loader, text
from stepscope.config.loader import is_a_template
from stepscope.config.model import Config
from stepscope.control.start_up import launched_with
from stepscope.errors import ConfigError, StepscopeError
from stepscope.procfs.processes import process_start
from stepscope.report.status import who
from stepscope.store import capture
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document, read_snapshot, write_atomically
from stepscope.store.outcome import FINAL_KINDS, Outcome
from stepscope.store.status import GONE, Status
from stepscope.util.wording import named_ranks

_NO_ANSWER_S = 15.0
# A job that was launched just now takes this long to load torch from a slow disk.
_NO_JOB_S = 20.0
_AFTER_ITS_END_S = 3.0
_ONE_WINDOW = ("warmup", "repeat", "every", "seconds", "out", "role", "numerics", "save_tensors")
_FOR_THE_ASCEND_RULES = {"profiler_level": "Level1", "aic_metrics": "PipeUtilization"}
_SHARE_DONE = {"waiting": 0.2, "warm-up": 0.4, "recording": 0.5, "writing": 0.8}


@dataclass
class CaptureResult:
    traces: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # What else the ranks have saved or said, where this host can read their manifests.
    cprofiles: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The traces again, by role. Those that step come first.
    roles: dict[str, list[str]] = field(default_factory=dict)


def wait_for_folder(
    control: ControlFolder, timeout: float | None, tell: Callable[[str], None]
) -> None:
    """Waits for the job to make its folder, so that a mistyped name makes none."""
    began = time.monotonic()
    if os.path.lexists(control.path) or control.fallback.is_dir():
        return
    tell(f"{control.path} does not exist yet; waiting for a job to start with it")
    while not (control.path.exists() or control.fallback.is_dir() or launched_with(control)):
        if (waited := time.monotonic() - began) > (timeout or _NO_JOB_S):
            raise StepscopeError(
                f"{control.path} is not a folder, and no job has made it in {waited:.0f} s. Name "
                "the job's PROF_CONFIG_PATH, or wait longer with --timeout."
            )
        time.sleep(0.25)


def ask(control: ControlFolder, window: dict[str, Any], tell: Callable[[str], None]) -> str:
    """Writes `window` over the config's other keys, such as prof_dir. Returns the request's id."""
    control.create()
    _check_the_role(control, window.get("role"))
    old, path = _old_settings(control, tell)
    kept = {key: value for key, value in old.items() if key not in _ONE_WINDOW}
    settings = {"version": 1} | kept | window
    if _is_on_ascend(control) and not settings.get("numerics"):
        settings |= {"analyse": True, "async_mode": False}
        asked = settings.setdefault("experimental_config", _FOR_THE_ASCEND_RULES)
        if asked == _FOR_THE_ASCEND_RULES and settings.get("detail") == "light":
            del settings["experimental_config"]
    write_atomically(path, _as_bytes(settings))
    return read_snapshot(path, text.MAX_BYTES).id


def withdraw(control: ControlFolder, request: str) -> None:
    """Takes back one that was made beside a series, so that no later launch serves it."""
    with suppress(OSError):
        if read_snapshot(control.single_capture, text.MAX_BYTES).id == request:
            control.single_capture.unlink()


def _check_the_role(control: ControlFolder, role: str | None) -> None:
    # While nothing steps, the role may be yet to start.
    living = [status for status in read_statuses(control)[0] if status.state not in GONE]
    known = sorted({status.role for status in living if status.role})
    if role not in (None, *known) and any(status.step for status in living):
        raise StepscopeError(
            f"no running process has the role {role}. There are: {', '.join(known)}."
        )


def _is_on_ascend(control: ControlFolder) -> bool:
    # Of a job that has not stepped yet, we know only what is installed beside us.
    devices = {s.device for s in read_statuses(control)[0] if s.state not in GONE} - {None}
    return "NPU" in devices if devices else find_spec("torch_npu") is not None


def _as_bytes(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )


def _old_settings(
    control: ControlFolder, tell: Callable[[str], None]
) -> tuple[dict[str, Any], Path]:
    """Returns the config's settings, and the file for the new ones.

    A config that asks for a series is left alone.
    """
    try:
        old = read_snapshot(control.config, text.MAX_BYTES).content
    except FileNotFoundError:
        return {}, control.config
    if is_a_template(old) or not old.strip():
        return {}, control.config
    try:
        config = loader.from_bytes(old)
    except ConfigError as error:
        raise ConfigError(f"{control.config}: {error} Fix or remove the file first.") from None
    if config.asks_for_a_series:
        return config.given, control.single_capture
    if old != _as_bytes(json.loads(json.dumps(text.parse(old)))):
        backup = control.config.with_suffix(f".{time.strftime('%Y%m%d-%H%M%S')}.bak")
        write_atomically(backup, old)
        tell(f"your own wording of the config is kept as {backup}")
    return config.given, control.config


def wait_for_answer(
    control: ControlFolder,
    request: str,
    config: Config,
    timeout: float | None,
    on_progress: Callable[[float, str], None],
    tell: Callable[[str], None],
) -> CaptureResult:
    began, told = time.monotonic(), set[str]()
    # From when a process that has not answered yet can be expected to.
    ready_at, launched = began, list[int]()
    awaited = "it" if config.seconds else "its first step"
    seen_alive: set[str] = set()
    while True:
        now, statuses = time.monotonic(), read_statuses(control)[0]
        seen_alive |= {s.process for s in statuses if s.state not in GONE}
        concerned = [s for s in statuses if s.process in seen_alive or _last(s, request)]
        concerned = [s for s in concerned if not config.why_not_for(s.role)]
        # A request for a certain step means nothing to a process that takes none.
        concerned = [s for s in concerned if config.start_step < 0 or s.health != "serving"]
        starting = [s for s in concerned if s.start_up_run and s.state not in GONE]
        starting = [s for s in starting if s.health != "serving"]
        if not concerned:
            launched = [pid for pid in launched if process_start(pid)] or launched_with(control)
        if starting or (launched and not concerned):
            ready_at = now
        waiting = [s for s in concerned if _still_to_answer(s, request, now - ready_at)]
        # One rank of a node reads the file for all, and what it refuses goes no further.
        if refusers := [s for s in concerned if (o := _last(s, request)) and o.kind == "refused"]:
            return _collect(refusers, request, config)
        timed_out = timeout is not None and now - began > timeout
        if concerned and (timed_out or not waiting):
            return _collect(concerned, request, config)
        patience_s = timeout or (_NO_JOB_S if ready_at == began else _AFTER_ITS_END_S)
        if not concerned and (timed_out or now - ready_at > patience_s):
            return CaptureResult(problems=[_no_job(control, launched)])
        news = {o.message for s in waiting if (o := _last(s, request)) and o.kind == "delayed"}
        if now - began > 1 and not any(_last(status, request) for status in concerned):
            if starting or (launched and not concerned):
                news.add(f"the job is starting; waiting for {awaited}")
            elif not concerned:
                news.add(f"no running job watches {control.path} yet; waiting for one")
        if any(status.health == "stalled" for status in waiting):
            news.add(f"the job is stalled. For where and why: stepscope report {control.path}")
        for message in sorted(news - told):
            tell(message)
        told |= news
        if waiting:
            done = sum(_SHARE_DONE.get(s.state, 0) for s in waiting) + len(concerned) - len(waiting)
            on_progress(done / len(concerned), _doing(waiting[0], request))
        else:
            on_progress(0, "looking for the job")
        time.sleep(0.1 + len(statuses) / 1000)


def _no_job(control: ControlFolder, launched: list[int]) -> str:
    found = (
        f"process {launched[0]} was launched with {control.path}, but has built no model yet"
        if launched
        else f"no running job watches {control.path}"
    )
    return (
        f"{found}. The request stays in the file for the next job. To find out why, run: "
        f"stepscope doctor {control.path}"
    )


def _last(status: Status, request: str) -> Outcome | None:
    return next((o for o in reversed(status.outcomes) if o.request == request), None)


def _still_to_answer(status: Status, request: str, waited: float) -> bool:
    if status.state in (*GONE, "off"):
        return False
    outcome = _last(status, request)
    if outcome is None:
        return waited < _NO_ANSWER_S or status.state != "idle"
    return outcome.kind not in FINAL_KINDS


def _doing(status: Status, request: str) -> str:
    outcome = _last(status, request)
    if outcome is not None and outcome.kind != "opened":
        return f"{outcome.message} (now at step {status.step})"
    return f"{status.state} at step {status.step}"


def _collect(statuses: list[Status], request: str, config: Config) -> CaptureResult:
    answer = CaptureResult()
    by_problem = defaultdict(list)
    for status in sorted(statuses, key=lambda status: status.takes_no_steps):
        outcome = _last(status, request)
        if status.takes_no_steps and status.health in ("ended", "finished") and not outcome:
            continue
        if outcome is not None and outcome.trace:
            answer.roles.setdefault(status.role or "", []).append(outcome.trace)
            answer.traces.append(outcome.trace)
            _read_manifest(answer, Path(outcome.trace).parent, status.rank)
            if outcome.flaw:
                by_problem[outcome.flaw].append(status)
        elif outcome is None or outcome.kind not in FINAL_KINDS:
            by_problem[_why_no_answer(status, outcome)].append(status)
        elif outcome.kind != "ignored" or config.selects(status.rank):
            by_problem[outcome.message].append(status)
    answer.problems = [f"{who(statuses, its)}: {why}" for why, its in by_problem.items()]
    if not answer.traces and not answer.problems:
        answer.problems.append(f"the job has only {named_ranks(s.rank for s in statuses)}")
    return answer


def _read_manifest(answer: CaptureResult, folder: Path, rank: int) -> None:
    with suppress(OSError, StepscopeError):
        path = capture.manifest_path(folder, rank)
        manifest = read_document(path, capture.VERSION, capture.Manifest)
        answer.cprofiles += [str(folder / manifest.cprofile)] if manifest.cprofile else []
        answer.warnings += [text for text in manifest.warnings if text not in answer.warnings]


def _why_no_answer(status: Status, outcome: Outcome | None) -> str:
    if status.state in GONE:
        return f"no trace: the process is {status.state}"
    if status.state == "off":
        return status.warnings[-1]
    if outcome is None and status.start_up_run:
        return "no trace yet: it has not taken a step. The request stays in the file"
    if outcome is None:
        return "it has not read the request. Did another edit replace it?"
    return f"no trace yet; it is {status.state} at step {status.step}: {outcome.message}"
