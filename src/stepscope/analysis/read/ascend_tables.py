"""Reads the tables beside an Ascend trace: kernels, memory, metadata, totals and communication."""

import csv
import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.ascend import (
    AscendRecords,
    KernelDetails,
    Link,
    Packets,
    ParallelGroup,
    Transfer,
)
from stepscope.analysis.model.flops import kernel_flops
from stepscope.analysis.model.trace import (
    UNKNOWN,
    Allocations,
    DeviceEvents,
    Kind,
    Numbering,
    Trace,
    nanoseconds,
)
from stepscope.analysis.read.chrome import exact_time
from stepscope.analysis.read.sqlite_file import Database
from stepscope.errors import StepscopeError
from stepscope.util.redaction import without_secrets
from stepscope.util.wording import counted

SHAPES = ("type", "inputshapes", "outputshapes", "inputformats", "outputformats")
_UNITS = {
    "mac": "cube",
    "vec": "vector",
    "mte1": "moves within the core",
    "mte2": "loads",
    "mte3": "stores",
    "fixpipe": "stores",
    "scalar": "scalar",
}
# Cards with one kind of core write no prefix.
_RATIOS = {f"{core}{key}_ratio": _UNITS[key] for core in ("aic_", "aiv_", "") for key in _UNITS}
# The counters of a shorter kernel show only its start and its end.
_SHORTEST_NS = 20_000


def add_kernel(records: AscendRecords, start: int, length: int, row: Mapping[str, Any]) -> None:
    """Records a kernel's FLOPs and counters, from its row in kernel_details.csv or in the database.

    The row's keys are in lower case, with no spaces.
    """
    flops = kernel_flops(*(str(row.get(key) or "") for key in SHAPES))
    if not flops and length < _SHORTEST_NS:
        return
    ratios = [(min(_number(row[key]), 1), _RATIOS[key]) for key in row.keys() & _RATIOS]
    busy, unit = max((each for each in ratios if each[1] != "scalar"), default=(0, ""))
    scalar = max((ratio for ratio, name in ratios if name == "scalar"), default=0)
    blocks = int(_number(row.get("blockdim") or row.get("blocknum")))
    is_cube = any(ratio and name == "cube" for ratio, name in ratios)
    records.kernels[start] = KernelDetails(
        flops, unit if busy > 0 else "", busy, scalar, blocks, is_cube
    )
    if is_cube and "aiv_total_cycles" in row and (us := _number(row.get("aicore_time(us)"))):
        records.cube_mhz = max(records.cube_mhz, _number(row.get("aic_total_cycles")) / us)


def _number(cell: Any) -> float:
    with suppress(ValueError):
        if isfinite(number := float(str(cell).replace(",", "."))):
            return max(number, 0)
    return 0


# Reads Ascend's kernel_details.csv, also as a spreadsheet saves it.


_NEEDED = ("Name", "Start Time(us)", "Duration(us)")
_OPTIONAL = ("Step Id", "Stream ID", "Type", "Accelerator Core", "Input Shapes")


def read_kernel_details(path: Path) -> Trace:
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with open(path, encoding=encoding, errors="replace", newline="") as file:
        first = next((line for line in file if line.strip() and not line.startswith("sep=")), "")
        delimiter = max(",;\t", key=first.count)
        header = [_folded(name) for name in next(csv.reader([first], delimiter=delimiter), [])]
        if missing := [name for name in _NEEDED if _folded(name) not in header]:
            raise StepscopeError(f'it has no column "{missing[0]}"')
        columns = [_folded(name) for name in (*_NEEDED, *_OPTIONAL)]
        table = _Table(header, [header.index(name) if name in header else -1 for name in columns])
        try:
            for row in csv.reader(file, delimiter=delimiter, skipinitialspace=True):
                if any(map(str.strip, row)):
                    table.add(row)
        except csv.Error as error:
            raise StepscopeError(f"it is damaged ({error})") from None
    trace = table.finish()
    if table.is_cut_short:
        trace.notes.append(f"{path.name} is cut short, so it lacks the later kernels.")
    elif table.damaged:
        trace.notes.append(
            f"{path.name}: {counted(table.damaged, 'damaged row')} had to be left out."
        )
    return trace


def _folded(name: str) -> str:
    return name.lower().replace(" ", "").strip()


class _Table:
    def __init__(self, header: list[str], columns: list[int]) -> None:
        self.damaged = self._short_rows = 0
        # A spreadsheet may drop the empty cells at the end of any row, and a cut only the last's.
        self.is_cut_short = False
        self._header, self._columns, self._records = header, columns, AscendRecords()
        self._names, self._shapes, self._streams = Numbering(), Numbering({"": 0}), Numbering()
        self._steps: dict[int, tuple[int, int]] = {}
        self._rows = array("q")

    def add(self, row: list[str]) -> None:
        self._short_rows += (is_short := len(row) < len(self._header))
        self.is_cut_short = is_short and self._short_rows == 1 and not self.damaged
        if is_short and len(row) <= max(self._columns):
            self.damaged += 1
            return
        cells = (row[column].strip() if column >= 0 else "" for column in self._columns)
        name, began, took, step, stream, kind_name, core, shapes = cells
        if "e+" in began.lower() and len(began) < 17:
            raise StepscopeError(f"a spreadsheet has rounded its start times, as in {began}")
        start, length = (exact_time(text.replace(",", ".")) for text in (began, took))
        if UNKNOWN in (start, length):
            self.damaged += 1
            return
        kind = vocabulary.ascend_kind(name, core.upper())
        if kind is Kind.IGNORED:
            return
        if kind is Kind.COMPUTE:
            named = dict(zip(self._header, row, strict=False))
            add_kernel(self._records, start, length, named)
        # In graph mode each kernel has a name of its own, so its type is what adds up.
        label = kind_name if kind_name not in ("", "N/A") else name
        label = vocabulary.collective_name(label)
        shape = self._shapes["" if shapes == "N/A" else shapes.strip('"')]
        self._rows.extend(
            (start, start + length, self._names[label, kind], self._streams[stream], shape)
        )
        step = re.sub(r"[.,]0*$", "", step)  # As pandas saves a column with a gap.
        if step.isdecimal() and len(step) < 19:
            first, last = self._steps.get(int(step), (start, start))
            self._steps[int(step)] = min(first, start), max(last, start + length)

    def finish(self) -> Trace:
        if not self._rows:
            raise StepscopeError("it has no kernel with a readable start time and duration")
        rows = np.frombuffer(self._rows, np.int64).reshape(-1, 5)
        columns = rows[np.argsort(rows[:, 0], kind="stable")].T
        unknown = np.full(len(rows), UNKNOWN)
        return Trace(
            names=list(self._names),
            shapes=list(self._shapes),
            device=DeviceEvents(*columns, launch=unknown, launch_end=unknown, caller=unknown),  # type: ignore[misc]
            is_ascend=True,
            ascend=self._records,
            steps=[(number, *times) for number, times in self._steps.items()],
        )


def add_details(trace: Trace, details: Trace) -> None:
    """Adds kernel_details.csv to a trace.

    trace_view.json has the same kernels, but not their shapes or their counters.
    """
    found = np.searchsorted(details.device.start, trace.device.start - 500)
    found = np.minimum(found, len(details.device) - 1)
    same = np.abs(details.device.start[found] - trace.device.start) <= 500
    trace.device.shape = np.where(same, details.device.shape[found] + len(trace.shapes), 0)
    trace.device.shape[details.device.shape[found] == 0] = 0
    trace.shapes += details.shapes
    known, ours = details.ascend.kernels, trace.device.start[same].tolist()
    pairs = zip(ours, details.device.start[found][same].tolist(), strict=True)
    trace.ascend.kernels = {start: known[theirs] for start, theirs in pairs if theirs in known}
    trace.ascend.cube_mhz = details.ascend.cube_mhz
    trace.notes += details.notes


# Ascend's table of the memory that operators hold.


def allocations(rows: Iterable[tuple[Any, ...]]) -> Allocations:
    """Builds the table of allocations.

    Each row has a name, bytes, time and total at allocation and at release, and the device.
    """
    events = []
    for number, (name, size, made, then, freed, left, device) in enumerate(rows):
        if not name.startswith("cann::"):  # CANN's own pool has totals of its own.
            for time, change, total in ((made, size, then), (freed, -size, left)):
                if time is not None and total is not None:
                    events.append((int(time), int(change), number, int(total), int(device)))
    return Allocations(*np.array(sorted(events), np.int64).reshape(-1, 5).T)


def read_memory(path: Path) -> Allocations:
    def number(row: dict[str, str], column: str, unit: int) -> int | None:
        return round(float(row[column]) * unit) if row[column].strip() else None

    def rows(table: Iterable[dict[str, str]]) -> Iterator[tuple[Any, ...]]:
        for row in table:
            times = [row[f"{when} Time(us)"].strip() for when in ("Allocation", "Release")]
            made, freed = (nanoseconds(time) if time else None for time in times)
            then = number(row, "Allocation Total Allocated(MB)", 2**20)
            left = number(row, "Release Total Allocated(MB)", 2**20)
            device = row["Device Type"].partition(":")[2] or -1
            yield row["Name"], number(row, "Size(KB)", 1024), made, then, freed, left, device

    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            return allocations(rows(csv.DictReader(file, restval="")))
    except (csv.Error, KeyError, TypeError, ValueError, OverflowError) as error:
        raise StepscopeError(f"it is damaged, or of an unknown layout ({error})") from None


# What a result says of its job and its card: groups, variables, cores and their rated clock.


METADATA_KEYS = ("ENV_VARIABLES", "parallel_group_info")


def add_metadata(trace: Trace, metadata: Mapping[str, Any]) -> None:
    variables, groups = (metadata.get(key) or {} for key in METADATA_KEYS)
    trace.ascend.variables |= {
        name: without_secrets(name, str(value)) for name, value in variables.items() if value
    }
    for name, group in groups.items():
        ranks = list(map(int, group["global_ranks"]))
        trace.ascend.groups[str(_number_of(name))] = ParallelGroup(str(group["group_name"]), ranks)
    # A collective's name has only the last three digits of its group's number.
    uses = Counter(number[-3:] for number in trace.ascend.groups)
    trace.header.setdefault("distributedInfo", {})["pg_config"] = [
        {"pg_name": number[-3:], "ranks": group.ranks}
        for number, group in trace.ascend.groups.items()
        if uses[number[-3:]] == 1
    ]


def add_card(trace: Trace, path: Path) -> None:
    card = json.loads(path.read_bytes())["DeviceInfo"][0]
    cores, mhz = (int(float(card.get(key) or 0)) for key in ("ai_core_num", "aic_frequency"))
    trace.ascend.cores, trace.ascend.rated_mhz = cores, mhz


def _number_of(communicator: str) -> int:
    # The vendor's tables name a group by two polynomial hashes of its communicator's name.
    high = low = 0
    for code in map(ord, communicator):
        high, low = (29 * high + code) % 2**32, (131 * low + code) % 2**32
    return high << 32 | low


_NAMES = [
    ("all kernels", Kind.COMPUTE),
    # The vendor counts the time in a pipeline's receives as its bubble.
    ("hcom_receive", Kind.COMMUNICATION),
    ("all other communication", Kind.COMMUNICATION),
]


def read_step_totals(path: Path) -> Trace:
    """Reads step_trace_time.csv, for a result that has nothing finer.

    Lays each step's totals end to end, so their order and their times mean nothing.
    """
    rows, steps, at = [], [], 0
    with open(path, encoding="utf-8-sig", newline="") as file:
        for index, row in enumerate(csv.DictReader(file)):
            computing, exposed, bubble, free = (
                max(round(1000 * float(row[name])), 0)
                for name in ("Computing", "Communication(Not Overlapped)", "Bubble", "Free")
            )
            began, bubble = at, min(bubble, exposed)
            for name, length in enumerate((computing, bubble, exposed - bubble)):
                if length > 0:
                    rows.append((at, at + length, name, 0, 0))
                at += length
            at += free
            steps.append((int(float(row["Step"] or index)), began, at))
    if not rows:
        raise StepscopeError("it has no step with any work")
    unknown = np.full(len(rows), UNKNOWN)
    device = DeviceEvents(*(*np.array(rows, np.int64).T, unknown, unknown, unknown))
    trace = Trace(list(_NAMES), [""], device=device, is_ascend=True, steps=steps)
    trace.has_only_totals = True
    trace.notes.append(f"Only the totals of {path.name} are known, and no kernel or call.")
    return trace


# The vendor's analysis of each collective and each link, from JSON or from analysis.db.


# "SDMA" is the sum of those within a node.
_TRANSPORTS = ("RDMA", "HCCS", "PCIE", "SIO")
# Older releases list each call in the matrix, and newer ones a sum for each kind.
_SUMS = re.compile(r"hcom_|.*-total@")
# A name with its group, two ranks of that group, a transport, megabytes and milliseconds.
LinkRow = tuple[str, Any, Any, str, float, float]


def read_transfers(path: Path) -> list[Transfer]:
    found = []
    for name, call in _entries(path):
        if name.startswith("hcom_"):
            times, by_link = (call[f"Communication {part} Info"] for part in ("Time", "Bandwidth"))
            packets = [
                _packets(transport, size, *figures)
                for transport in by_link.keys() & _TRANSPORTS
                for size, figures in by_link[transport].get("Size Distribution", {}).items()
            ]
            megabytes = sum(by_link[t]["Transit Size(MB)"] for t in by_link.keys() & _TRANSPORTS)
            elapsed, transit = (times[f"{part} Time(ms)"] for part in ("Elapse", "Transit"))
            start = times.get("Start Timestamp(us)", 0)
            found.append(_transfer(name, start, elapsed, transit, packets, megabytes))
    return found


def query_transfers(database: Database) -> list[Transfer]:
    packets = defaultdict(list)
    query = (
        "SELECT hccl_op_name, group_name, step, transport_type, package_size, count, "
        f"total_duration FROM CommAnalyzerBandwidth WHERE transport_type IN {_TRANSPORTS} "
        "AND count > 0"
    )
    for row in database.rows(query, "CommAnalyzerBandwidth"):
        packets[row[:3]].append(_packets(*row[3:]))
    query = (
        "SELECT hccl_op_name, group_name, step, start_timestamp, elapse_time, transit_time "
        "FROM CommAnalyzerTime WHERE hccl_op_name LIKE 'hcom%'"
    )
    return [
        _transfer(row[0], row[3], row[4], row[5], own, sum(p.bytes * p.number for p in own) / 1e6)
        for row in database.rows(query, "CommAnalyzerTime")
        for own in [packets[row[:3]]]
    ]


def read_links(path: Path, groups: Mapping[str, ParallelGroup]) -> list[Link]:
    def rows() -> Iterator[LinkRow]:
        for name, by_pair in _entries(path):
            for pair, link in by_pair.items():
                first, second = pair.split("-", 1)
                moved = link["Transit Size(MB)"], link["Transit Time(ms)"]
                yield name, first, second, link["Transport Type"], *moved

    return _links(rows(), groups)


def query_links(database: Database, groups: Mapping[str, ParallelGroup]) -> list[Link]:
    query = (
        "SELECT hccl_op_name || '@' || group_name, src_rank, dst_rank, transport_type, "
        "transit_size, transit_time FROM CommAnalyzerMatrix"
    )
    return _links(database.rows(query, "CommAnalyzerMatrix"), groups)


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    for step in json.loads(path.read_bytes()).values():
        yield from (step.get("p2p", {}) | step.get("collective", {})).items()


def _packets(transport: str, megabytes: Any, number: Any, milliseconds: float) -> Packets:
    return Packets(transport, round(1e6 * float(megabytes)), int(number), round(1e6 * milliseconds))


def _transfer(
    name: str,
    start_us: float,
    elapsed_ms: float,
    transit_ms: float,
    packets: list[Packets],
    megabytes: float,
) -> Transfer:
    # CANN 8.3 gives a call no time in transit, though its packets have theirs.
    start, elapsed = (round(ns) for ns in (1e3 * float(start_us), 1e6 * elapsed_ms))
    if not 0 <= start <= start + elapsed < 2**62:
        raise ValueError(f"{name} has an impossible time")
    on_the_links = sum(each.ns for each in packets)
    transit = min(round(1e6 * transit_ms) or on_the_links, elapsed)
    return Transfer(name, start, elapsed, transit, round(1e6 * megabytes), packets)


def _links(rows: Iterable[LinkRow], groups: Mapping[str, ParallelGroup]) -> list[Link]:
    found: dict[tuple[str, str, str], Link] = {}
    for name, first, second, transport, megabytes, milliseconds in rows:
        is_timed = milliseconds > 0 and megabytes > 0 and isfinite(megabytes + milliseconds)
        if transport in _TRANSPORTS and _SUMS.match(name) and is_timed:
            number, ends = name.rpartition("@")[2], [int(first), int(second)]
            role = ""
            if (group := groups.get(number)) and max(ends) < len(group.ranks):
                role, ends = group.role, [group.ranks[end] for end in ends]
            link = Link(role, ends[0], ends[1], transport, 0, 0)
            link = found.setdefault((number, first, second), link)
            link.bytes += round(1e6 * megabytes)
            link.transit_us += 1e3 * milliseconds
    return list(found.values())
