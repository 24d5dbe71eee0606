"""What a process and its monitor say to each other. Both sides are the same release."""

from typing import Any, Literal

from msgspec import Struct

from stepscope.config.loader import from_data
from stepscope.config.request import Request
from stepscope.host.gil_layout import GilLayout
from stepscope.runtime.context import StepRange
from stepscope.runtime.event_log import Event
from stepscope.runtime.identity import Identity
from stepscope.store.conditions import Compiler, Work
from stepscope.store.samples import Frame, Settings
from stepscope.store.status import Outcome
from stepscope.store.trouble import Crash, OutOfMemory


class Message(Struct, tag=True):
    """Its class's name tells the receiver what it is."""


# From the job.


class WindowSteps(Struct):
    """Of the window that is open, or else of the one that is next."""

    is_open: bool
    start: int
    length: int


class Facts(Struct):
    """All that the monitor's status needs of the process, beyond the words that they share."""

    identity: Identity
    # "idle", "waiting", "warm-up", "recording", "writing", "off", "exiting" or "exited".
    state: str
    will_train: bool
    has_an_optimizer: bool
    driver: str | None
    global_offset: int | None
    dtypes: dict[str, int] | None
    device: str
    after_a_window: str
    backend: str | None
    close: dict[str, str] | None
    window: WindowSteps | None
    windows_opened: int
    last_opened: str | None
    profiled_steps: list[StepRange]
    children: list[int]
    crash: Crash | None
    compiler: Compiler
    first_work: Work | None
    work: Work | None
    runs_npu_monitor: bool


class FirstStep(Struct):
    time: float
    step: int
    # The name for the run, unless its ranks agree on another.
    run: str
    settings: Settings
    loop: list[Frame]
    device_bytes: int | None
    device_address: str | None
    # What its process group meets through, if it has one.
    store: Literal["tcp", "other"] | None


class Refusal(Struct):
    """The allocator's, with its state as a pickle."""

    event: OutOfMemory
    snapshot: bytes | None


class Update(Message):
    """Several threads send these, so a part may come twice, and the highest serial counts."""

    serial: int
    facts: Facts
    events: list[Event] = []
    first_step: FirstStep | None = None
    device_rows: list[list[int]] = []
    refusal: Refusal | None = None


class Hello(Message):
    """The shared memory comes with it."""

    version: str
    # Its files have this for the run's name until its first step. An exec would give another.
    start_up_run: str
    started: float
    folder: str | None
    cwd: str
    program: str
    script: str | None
    on_ascend: bool
    cann_logs: str
    alert_url: str
    mirror: str
    daemon_variables: dict[str, str]
    gil: GilLayout | None
    update: Update
    # The rest is what an earlier monitor knew.
    run: str | None
    config: dict[str, Any] | None
    requests: list[str]
    outcomes: list[Outcome]
    warnings: list[str]


class Answer(Message):
    number: int
    value: Any = None
    error: str | None = None


class ThreadFrames(Struct):
    name: str
    training: bool
    frames: list[Frame]


class Threads(Struct):
    threads: list[ThreadFrames]
    # The rank that the training thread sends to or receives from, and the error that it handles.
    peer: int | None = None
    handling: str = ""

    @property
    def training(self) -> list[Frame]:
        return next((thread.frames for thread in self.threads if thread.training), [])


class Collectives(Struct):
    """torch's flight recorders, as the JSON that they give, and each group's ranks."""

    dumps: list[str]
    groups: dict[str, list[int]]


# From the monitor.


class Failed(Message):
    """It cannot serve this process."""

    why: str


class Say(Message):
    text: str


class Configure(Message):
    """The watch's settings. The job keeps the whole config, for a later monitor."""

    request: str | None
    watch: bool
    # None where the user has not said: it is then on for as long as it costs little.
    device_time: bool | None
    config: dict[str, Any] | None


class PackedRequest(Struct):
    id: str
    config: dict[str, Any]
    origin: str
    start_step: int
    agreed: bool
    file_name: str | None
    trigger: dict[str, Any] | None
    opens: bool

    @classmethod
    def of(cls, request: Request) -> "PackedRequest":
        fields = {name: getattr(request, name) for name in cls.__struct_fields__}
        fields["config"] = request.config.as_given()
        return cls(**fields)

    def unpacked(self) -> Request:
        fields = {name: getattr(self, name) for name in self.__struct_fields__}
        fields["config"] = from_data(self.config)
        return Request(**fields)


class Submit(Message):
    request: PackedRequest


class CaptureByTheClock(Message):
    request: PackedRequest
    # The same on every rank, and so is the capture's folder.
    run: str
    traces: bool


class NpuMonitor(Message):
    """A request of `dyno npu-monitor`, as it came."""

    options: dict[str, str]


class Joined(Message):
    run: str


class Identify(Message):
    """The process may have set its role or its rank since it last said them."""


class Ready(Message):
    """Whatever the config asks of the first step has been sent."""


class FatalFile(Message):
    """The file for faulthandler comes with it."""


class AllowReading(Message):
    pid: int


class Question(Message):
    number: int


class ReadThreads(Question):
    only_training: bool = False


class ReadCollectives(Question):
    pass


class CallStore(Question):
    method: Literal["add", "compare_set", "set"]
    arguments: list[str | int]


FromMonitor = (
    Failed
    | Say
    | Configure
    | Submit
    | CaptureByTheClock
    | NpuMonitor
    | Joined
    | Identify
    | Ready
    | FatalFile
    | AllowReading
    | ReadThreads
    | ReadCollectives
    | CallStore
)
