"""The protocol of dynolog and msMonitor's daemon: addresses and datagrams."""

import os
import pwd
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from stepscope.errors import StepscopeError

# Where the daemons listen, and whom we believe.


DYNOLOG_SETTING = "STEPSCOPE_DYNOLOG_SOCKET"
MSMONITOR_SETTING = "STEPSCOPE_MSMONITOR_SOCKET"
UIDS_SETTING = "STEPSCOPE_DAEMON_UIDS"
# Those of the job's environment that decide where its daemons are.
VARIABLES = (
    DYNOLOG_SETTING,
    MSMONITOR_SETTING,
    UIDS_SETTING,
    "KINETO_IPC_SOCKET_DIR",
    "SLURM_JOB_ID",
)
# How the state of a daemon begins in status files, unless it answers.
NOT_REACHED = "not reached"


@dataclass(frozen=True)
class Endpoint:
    name: str
    # A path, or an abstract name with a NUL at each end, as the daemons bind theirs.
    address: str
    job: int
    # Where our own socket must lie, or None for an abstract one. dynolog aborts on the wrong kind.
    client_folder: str | None = None

    def __str__(self) -> str:
        abstract = self.address.startswith("\0")
        return f"{self.name} at {'@' + self.address.strip(chr(0)) if abstract else self.address}"


def endpoints(environ: Mapping[str, str]) -> list[Endpoint]:
    folder = environ.get("KINETO_IPC_SOCKET_DIR")
    dynolog = _address(
        environ.get(DYNOLOG_SETTING) or (f"{folder}/dynolog" if folder else "@dynolog")
    )
    # Spelt as given, since dynolog compares it with its own setting letter by letter.
    client_folder = None if dynolog.startswith("\0") else dynolog.rpartition("/")[0] or "."
    slurm_job = environ.get("SLURM_JOB_ID", "")
    job = int(slurm_job) if slurm_job.isdecimal() and len(slurm_job) < 19 else 0
    found = [Endpoint("dynolog", dynolog, job, client_folder)]
    with suppress(KeyError):  # A container's user may have no entry, and so no home.
        address = (
            environ.get(MSMONITOR_SETTING) or f"{pwd.getpwuid(os.getuid()).pw_dir}/dynolog.sock"
        )
        found.append(Endpoint("msMonitor", _address(address), 0))
    return found


def _address(text: str) -> str:
    return f"\0{text[1:]}\0" if text.startswith("@") else text


def trusted_uids(environ: Mapping[str, str]) -> frozenset[int]:
    uids = {0, os.getuid(), os.geteuid()}
    for user in environ.get(UIDS_SETTING, "").replace(",", " ").split():
        try:
            uids.add(int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid)
        except KeyError:
            raise StepscopeError(f"{UIDS_SETTING} has {user!r}, expected a uid or a user") from None
    return frozenset(uids)


# The datagrams: a 40-byte header and a payload, in native byte order with C alignment.


MAX_DATAGRAM = 64 << 10
_HEADER = struct.Struct("Q32s")
_EVENTS_AND_ACTIVITIES = 3


class BadDatagram(StepscopeError):
    """Its message never quotes the datagram, so that a flood of them is logged once."""


class TraceStatus(NamedTuple):
    """For msMonitor. `state` is 0 when idle, 1 when running, 2 when waiting for its step."""

    state: int
    step: int
    start_step: int = -1
    stop_step: int = -1


def _datagram(kind: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(len(payload), kind) + payload


def registration(device: int, pid: int, job: int) -> bytes:
    return _datagram(b"ctxt", struct.pack("iiq", device, pid, job))


def poll(pids: Sequence[int], job: int) -> bytes:
    payload = struct.pack(f"iiq{len(pids)}i", _EVENTS_AND_ACTIVITIES, len(pids), job, *pids)
    return _datagram(b"req", payload)


def status_report(kind: bytes, status: TraceStatus, pid: int, job: int) -> bytes:
    fields = (min(field, 2**31 - 1) for field in status)
    return _datagram(kind, struct.pack("iiiiiq", *fields, pid, job))


def config_text(datagram: bytes) -> str:
    """Returns the config in one of the daemon's answers; empty when it has none for us."""
    if len(datagram) > MAX_DATAGRAM:
        raise BadDatagram("it is larger than 64 KiB")
    if len(datagram) < _HEADER.size:
        raise BadDatagram("it is shorter than a header")
    size, padded = _HEADER.unpack_from(datagram)
    kind, payload = padded.partition(b"\0")[0], datagram[_HEADER.size :]
    if size != len(payload):
        raise BadDatagram("its length is not what its header says")
    if kind == b"ctxt":
        return ""
    if kind != b"req":
        raise BadDatagram("it is of an unknown type")
    try:
        return payload.rstrip(b"\0").decode().strip()
    except UnicodeDecodeError:
        raise BadDatagram("its text is not UTF-8") from None
