"""Why is nothing happening?"""

import json
import os
import site
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from stepscope.analysis.read import run_record
from stepscope.classify.health import current, read_statuses
from stepscope.config.loader import load
from stepscope.config.model import AS_SOON_AS_POSSIBLE, Config
from stepscope.errors import ConfigError
from stepscope.protocol.daemon import NOT_REACHED, Endpoint, endpoints
from stepscope.report.status import ago, remarks, trouble_line
from stepscope.store.control import ControlFolder
from stepscope.store.files import daemon_folder
from stepscope.store.status import GONE, TROUBLE
from stepscope.util import environment
from stepscope.util.programs import python_arguments
from stepscope.util.wording import counted, rank_text


def explain(config: Config) -> list[str]:
    """Describes a config in plain words."""
    accepted = [
        f"It accepts {each['kind']} " + (f"in {each['place']}." if each["place"] else "anywhere.")
        for each in config.accept
    ]
    return [*_windows(config), *_watch(config), *accepted]


def _watch(config: Config) -> list[str]:
    triggers, factors = config.triggers, config.trigger_factors
    if not config.watch:
        return ["The step watch is off" + (", so no trigger fires." if factors else ".")]
    causes = " or ".join(f"{name} {factor:g}" for name, factor in factors.items())
    limits = f"at most {triggers['max_captures']} times, {triggers['cooldown_s']:g} s apart"
    return [f"It captures by itself on {causes}, {limits}."] if causes else []


def _windows(config: Config) -> list[str]:
    if config.start_step == 0:
        given = "is 0" if "start_step" in config.given else "is left out"
        return [f'It opens no window, since start_step {given}. "start_step": -1 captures now.']
    if config.is_rank and not config.rank_list:
        return ["It opens no window, since is_rank is true and rank_list is empty."]
    soon = config.start_step == AS_SOON_AS_POSSIBLE
    when = "as soon as possible" if soon else f"once {config.start_step} steps have finished"
    warmup = f"drops {config.warmup} and " if config.warmup else ""
    ranks = f"ranks {rank_text(config.rank_list)}" if config.is_rank else "every rank"
    length = f"for {config.seconds:g} s" if config.seconds else f"{counted(config.active, 'step')}"
    length = "until a step goes wrong" if config.watches_numerics and not config.seconds else length
    what = (
        "looks at the values" + (" of" if length[0].isdigit() else "")
        if config.numerics
        else "records"
    )
    lines = [f"A window opens {when}, {warmup}{what} {length} on {ranks}."]
    lines += [f"{text.capitalize()}." for text in config.ignored_switches]
    if config.window_count != 1:
        count = f"{config.window_count} in all" if config.window_count else "until the file changes"
        lines.append(f"A new one opens every {config.period} steps, {count}.")
    if config.rank_list and not config.is_rank:
        lines.append("rank_list is ignored, since is_rank is false.")
    return [*lines, f"Captures go to {config.out or config.prof_dir}"]


_RECORDER_SIZE = "TORCH_HCCL_TRACE_BUFFER_SIZE"
_WATCHDOG_OFF = {"HCCL_ASYNC_ERROR_HANDLING": "0", "HCCL_BLOCKING_WAIT": "1"}
# In a child, since a broken torch can take its process down.


@dataclass(frozen=True)
class Diagnosis:
    verdict: Literal["ok", "note", "problem"]
    subject: str
    message: str


def diagnose(folder: str | None) -> list[Diagnosis]:
    checks = [_installation(), *_torch(has_a_job=bool(folder)), *_environment(folder)]
    if folder:
        control = ControlFolder(os.path.expanduser(folder))
        checks += _daemon(control) if control.path == daemon_folder() else _folder(control)
        checks += _job(control)
    return checks


def _installation() -> Diagnosis:
    homes = [*site.getsitepackages(), site.getusersitepackages()]
    if any(Path(home, "stepscope.pth").exists() for home in homes):
        return Diagnosis(
            "ok", "install", f"{sys.executable} arms itself when the variables are set"
        )
    if "sitecustomize" in sys.modules and "sitecustomize_template" in os.getenv("PYTHONPATH", ""):
        return Diagnosis("ok", "install", "sitecustomize_template is on PYTHONPATH")
    remedy = "Install the wheel there, or launch with: stepscope run -- CMD"
    return Diagnosis("problem", "install", f"{sys.executable} has no stepscope.pth. {remedy}")


def _torch(*, has_a_job: bool) -> Iterator[Diagnosis]:
    if find_spec("torch") is None:
        yield Diagnosis("note", "torch", "not installed here; only the job's own Python needs it")
        return
    environ = environment.unarmed(os.environ)
    command = [sys.executable, *python_arguments("stepscope.control.torch_probe", "", sys.path)]
    try:
        probe = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        yield Diagnosis("problem", "torch", "importing it takes over two minutes")
        return
    if probe.returncode:
        said = probe.stderr.strip().splitlines() or [f"it ended with code {probe.returncode}"]
        yield Diagnosis("problem", "torch", f"cannot be loaded: {said[-1]}")
        return
    version, device, backend, close = json.loads(probe.stdout.splitlines()[-1])
    yield Diagnosis("ok", "torch", f"{version} on {device}, profiled through {backend}")
    yield Diagnosis("ok", "close path", f"{close['path']}: {close['reason']}")
    if device == "NPU" and not has_a_job:
        yield from _flight_recorder(os.environ)


def _flight_recorder(variables: Mapping[str, str]) -> Iterator[Diagnosis]:
    # Unlike NCCL's, HCCL's is off unless it is given a size.
    if not variables.get(_RECORDER_SIZE, "").strip().lstrip("0"):
        yield Diagnosis(
            "note",
            "flight recorder",
            "it is off, so a hang's report may not tell which rank the others wait for. Launch "
            f"with {_RECORDER_SIZE}=2000",
        )
    for name, value in _WATCHDOG_OFF.items():
        if variables.get(f"TORCH_{name}", variables.get(name, "")).strip() == value:
            yield Diagnosis(
                "note",
                "flight recorder",
                f"{name}={value} turns HCCL's watchdog off. The recorder cannot be read safely "
                "then, so a hang's report goes by the stacks alone",
            )


def _environment(folder: str | None) -> Iterator[Diagnosis]:
    mode, complaints = environment.read_mode(os.environ)
    if environment.disabled(os.environ):
        yield Diagnosis("problem", "environment", f"{environment.DISABLE} is set, so all is off")
    for complaint in complaints:
        harmless = complaint == environment.DEPRECATION
        yield Diagnosis("note" if harmless else "problem", "environment", complaint)
    if mode is None and not folder and not environment.disabled(os.environ):
        yield Diagnosis(
            "problem",
            "environment",
            f"neither {environment.CONFIG_PATH} nor {environment.USE_DAEMON}=1 is set. Set one "
            "before launching the job, or name a running job's folder: stepscope doctor DIR",
        )


def _folder(control: ControlFolder) -> Iterator[Diagnosis]:
    if not control.path.is_dir():
        fault = "is not a folder" if control.path.exists() else "does not exist"
        yield Diagnosis("problem", "control folder", f"{control.path} {fault}")
        return
    if not os.access(control.path, os.W_OK):
        where = f"a job's status goes to {control.fallback} on its own host"
        yield Diagnosis("note", "control folder", f"{control.path} is read-only, so {where}")
    if not control.config.exists():
        others = ", ".join(sorted(path.name for path in control.path.glob("*.json*")))
        found = f"; only that name is read, not {others}" if others else ""
        yield Diagnosis("note", "config", f"there is no {control.config}{found}")
        return
    try:
        config = load(control.config)
    except ConfigError as error:
        yield Diagnosis("problem", "config", str(error))
    else:
        yield Diagnosis("ok" if config.start_step else "note", "config", " ".join(explain(config)))


def _daemon(control: ControlFolder) -> Iterator[Diagnosis]:
    living = [status for status in read_statuses(control)[0] if status.state not in GONE]
    # We only look: a poll of our own would register us, and could take a request meant for a job.
    states = living[0].daemons if living else {str(e): _presence(e) for e in endpoints(os.environ)}
    found = any(not state.startswith(NOT_REACHED) for state in states.values())
    message = "; ".join(f"{where}: {state}" for where, state in states.items())
    remedy = (
        "" if found else ". Start it with its IPC monitor on, where this job can see its socket"
    )
    yield Diagnosis("ok" if found else "problem", "daemon", message + remedy)


def _presence(endpoint: Endpoint) -> str:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(endpoint.address)  # Sends nothing.
        except OSError as error:
            return f"{NOT_REACHED}: {error.strerror or error}"
    return "listening"


def _job(control: ControlFolder) -> Iterator[Diagnosis]:
    statuses, problems = read_statuses(control)
    statuses = current(statuses)
    yield from (Diagnosis("note", "status", problem) for problem in problems)
    if troubled := [status for status in statuses if status.health in TROUBLE]:
        first = troubled[0]
        yield Diagnosis("problem", "job", f"{trouble_line(statuses)[0]} Last step: {ago(first)}")
    elif living := [s for s in statuses if s.state not in GONE or s.health == "unknown"]:
        first = living[0]
        yield Diagnosis(
            "problem" if first.state == "off" or first.health == "unknown" else "ok",
            "job",
            f"{counted(len(living), 'process')}; rank {first.rank} is {first.health} at "
            f"step {first.step}"
            + (f" ({ago(first)}), counted by {first.driver}" if first.driver else ""),
        )
    elif statuses:
        last = statuses[0]
        yield Diagnosis(
            "problem",
            "job",
            f"the last run has {last.health}, at step {last.step}",
        )
    else:
        by_file = f"{environment.CONFIG_PATH}={control.path}"
        switch = f"{environment.USE_DAEMON}=1" if control.path == daemon_folder() else by_file
        yield Diagnosis(
            "problem",
            "job",
            f"no process has stepped with {switch}. The variable "
            "must be set before launch, and stepscope installed in the job's own Python. A job "
            "shows up once it has a model, an optimizer or a process group; one with none needs "
            "STEPSCOPE_ROLE or STEPSCOPE_STEP",
        )
    yield from (Diagnosis("note", "job", remark) for remark in remarks(statuses))
    closes = {f"{s.backend}, {c['path']} close: {c['reason']}" for s in statuses if (c := s.close)}
    yield from (Diagnosis("note", "job", close) for close in sorted(closes))
    if any(status.device == "NPU" for status in statuses):
        record = run_record.in_control_folder(control.path, None)
        for variables in [*record.environments.values()][:1] if record else ():
            yield from _flight_recorder(variables)
