"""What a status file says of one process."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from stepscope.errors import StepscopeError
from stepscope.store import older
from stepscope.store.files import read_document
from stepscope.store.numerics import StepValues
from stepscope.store.outcome import Outcome
from stepscope.store.samples import Frame
from stepscope.store.trouble import Crash, KillCount

VERSION = 1
NODES = "status/nodes"
TROUBLE = ("stalled", "crashed", "killed")
# Why a process takes no step although it does not hang: it waits for a person, or it works.
IDLE, WAITING_FOR_INPUT, DEBUGGING = "idle", "waiting_for_input", "debugging"
STARTING_WORKERS, SAVING, BUSY = "starting_workers", "saving", "busy"
SUSPENDED = "suspended"
# For another process of the job, which has one of those reasons.
WAITING = "waiting"
PAUSES = (DEBUGGING, WAITING_FOR_INPUT, SUSPENDED, STARTING_WORKERS, SAVING, BUSY, IDLE, WAITING)
# It has no agent, and has outlived the last process on its node that had one.
UNWATCHED = "unwatched"
GONE = ("exited", "dead", "silent", UNWATCHED)


class Recent(Struct):
    """The watch's last steps."""

    wall_us: list[int]
    # By the step log's names, over those outside our windows.
    median: dict[str, int]
    host_bytes: int | None
    device_bytes: int | None
    events: list[str]
    p95_us: int | None = None
    # Beside `wall_us`: each step's own work, and the number of the last.
    work_us: list[int] = []
    last_step: int = 0


class Lineage(Struct):
    """What readers need to put the processes of one job together."""

    # Processes that share one belong to one job. The first is the process's own name.
    ties: list[str] = []
    # The same for the ranks of one group.
    peers: str = ""
    names_a_role: bool = False
    starts_workers: bool = False
    has_an_optimizer: bool = True
    # A hash of its arguments and its folder, by which a relaunch is known.
    command: str = ""
    wants_alerts: bool = False
    # The id of the receiver that its launch has named.
    alerts_to: str | None = None


class Status(Struct):
    version: int
    updated: float
    host: str
    pid: int
    process_start: str | None
    job: str
    run: str
    rank: int
    world_size: int
    mode: str
    daemons: dict[str, str]
    state: str
    step: int
    global_step: int | None
    step_time_s: float | None
    recent: Recent | None
    driver: str | None
    backend: str | None
    close: dict[str, str] | None
    config_error: str | None
    outcomes: list[Outcome]
    warnings: list[str]
    values: StepValues | None = None
    # Such as CPU, CUDA or NPU.
    device: str | None = None
    # The monitor writes "starting", "training", "stalled" or a pause, and readers tell the rest.
    health: str = "training"
    # One of PAUSES, as the monitor saw it last.
    pause: str | None = None
    # The last step, or the last sign of other work.
    progress_at: float | None = None
    watched_from: float | None = None
    last_step_at: float | None = None
    # Readers fill this in.
    since_last_step_s: float | None = None
    stalled_after_s: float | None = None
    # With no step, as in an evaluation.
    runs_the_model: bool = False
    # The training thread, as last sampled.
    stack: list[Frame] = []
    crash: Crash | None = None
    kills: KillCount | None = None
    # Before the first step: the name of the run in this process's own files.
    start_up_run: str | None = None
    # So far it has neither an optimizer nor a process group.
    only_a_model: bool = False
    # The pid of the monitor that writes this, until it has written how the process has ended.
    monitor: int | None = None
    # Why the stacks are not sampled from outside.
    sampling: str | None = None
    # The script, with Slurm's or Kubernetes' name for the job.
    name: str | None = None
    # The script and its arguments, redacted, and the folder in which it was launched.
    command: list[str] = []
    folder: str | None = None
    # Of a worker whose own files are gone: the run in whose `-ended.json` files it is kept.
    kept_with: str | None = None
    owner: str | None = None
    role: str | None = None
    kin: Lineage = field(default_factory=Lineage)
    ended_at: float | None = None
    # It has no agent, and was reaped before its exit code could be read.
    ending_is_unknown: bool = False
    # It is a worker that has ended in the way in which its framework ends one on purpose.
    was_dismissed: bool = False
    # The signal that has ended it, where that is known.
    signal: int | None = None
    # Of its last looks, in a job with several roles.
    working_share: float | None = None
    # In a bundle: when it was judged. It is never judged again.
    as_of: float | None = None
    # By a signal or a debugger.
    is_suspended: bool = False
    is_working: bool = False
    # It takes work and hands it back, though it may be seen in one place only.
    makes_progress: bool = False
    # When an optimizer began to count the steps anew, which backward passes had counted.
    counted_since: float | None = None
    # Readers fill these in. Its steps are only backward passes, while an optimizer steps elsewhere.
    is_beside_trainers: bool = False
    # A run's name, which all processes of the job get.
    whole_job: str = ""

    @property
    def process(self) -> str:
        """Names the process by its host, its pid and its start.

        A container gives every launch the same host name and the same pids.
        """
        return f"{self.host}-{self.pid}-{(self.process_start or '0').rpartition(':')[2]}"

    @property
    def began(self) -> float:
        return self.watched_from or self.updated

    @property
    def takes_no_steps(self) -> bool:
        """Tells whether the process has taken no step so far, and has no optimizer either."""
        if self.is_beside_trainers:
            return True
        has_none = self.only_a_model or not self.kin.has_an_optimizer
        return self.start_up_run is not None and has_none

    @property
    def last_seen(self) -> float:
        """Returns when it was last seen, or for one that has failed, when it did."""
        return self.crash.time if self.crash else self.ended_at or self.updated

    @property
    def on_a_device(self) -> bool:
        return self.device not in (None, "CPU")

    @property
    def files_run(self) -> str:
        return self.start_up_run or self.run


class NodeFile(Struct):
    version: int
    processes: list[Status]


def read_file(path: Path) -> list[Status]:
    document = read_document(path, VERSION, dict[str, Any])
    try:
        found = msgspec.convert(document.get("processes", [document]), list[Status])
    except msgspec.ValidationError as error:
        raise StepscopeError(f"{path} is not a status file ({error}).") from None
    for status in found:
        older.upgrade_status(status)
    return found
