"""What a run log holds beside steps and stacks: the facts that tell why a job is slow."""

from msgspec import Struct

from stepscope.store.samples import Frame

# NVML's reasons for a lowered clock.
IDLE, POWER_CAP, HARDWARE_SLOWDOWN, THERMAL, POWER_BRAKE = 0x1, 0x4, 0x8, 0x60, 0x80
# These gauges count a file's openings. They have its path as the holder, and its size as `free`.
REOPENED, REOPENED_IN_WORKERS = "reopened_file", "reopened_in_workers"


class Gauge(Struct, omit_defaults=True):
    """Something of which a job can run out."""

    used: int
    free: int | None = None
    # What the newest of it is, or who has it.
    holder: str = ""
    frames: list[Frame] = []


class Wait(Struct, array_like=True):
    """The samples of one stack that were blocked on one thing."""

    node: int
    # "file", "file_lock", "peer", "lock", "full_pipe", "empty_pipe", "child" or "workers".
    kind: str
    # Such as the mount or the address. `detail` is the last file, or the holder.
    target: str
    detail: str
    us: int


class DeviceHealth(Struct, omit_defaults=True):
    """One reading by the driver's library. None is what it does not tell."""

    # As the vendor's tools name it.
    name: str
    time: float
    clock_mhz: int | None = None
    most_mhz: int | None = None
    reasons: int | None = None
    celsius: int | None = None
    watts: int | None = None
    most_watts: int | None = None
    # Uncorrected memory errors since the driver was loaded, and Ascend's active error codes.
    memory_errors: int | None = None
    error_codes: list[int] = []
    # Processes on the device that are not this job's.
    tenants: int | None = None
    # All processes on it, and the percentage of the time for which any kernel ran.
    processes: int | None = None
    utilisation: int | None = None
    # Ascend's own judgement of its error codes: 0 is none, and 1 to 3 are minor to critical.
    alarm: int | None = None
    driver: str | None = None
