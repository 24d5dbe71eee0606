"""Reads Ascend's result as a database, by turning its rows into the events of the text form."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stepscope.analysis.model.trace import Trace
from stepscope.analysis.read import ascend_tables
from stepscope.analysis.read.chrome import Arguments, ChromeEvent, ChromeReader
from stepscope.analysis.read.sqlite_file import Database, opened
from stepscope.errors import StepscopeError

_PROCESSES = {1: "Python", 2: "Ascend Hardware", 3: "HCCL", 4: "CANN"}
_HOST, _HARDWARE, _HCCL, _CANN = _PROCESSES
_CATEGORIES = {50001: "cpu_op", 50003: "python_function"}
_THREAD = "globalTid & 4294967295"
_KNOWN_SCHEMA = "1"
_ACL_LEVEL = 20000


def read(path: Path) -> Trace:
    with opened(path) as database:
        text = _Strings(database.rows("SELECT id, value FROM STRING_IDS"))
        (trace,) = ChromeReader.of_events(_events(database, text)).finish(by_device=False)
        if not database.tables >= {"TASK", "COMPUTE_TASK_INFO"}:
            trace.device = trace.device.take(slice(0))
        if not len(trace.host) and not len(trace.device):
            raise StepscopeError(
                " ".join(database.notes[:1]).rstrip(".") or "it has no operators, ranges or kernels"
            )
        if missing := _missing_tables(database):
            trace.notes.append(
                f"{path.name} lacks {missing}, so the device's figures are not whole."
            )
        trace.allocations = ascend_tables.allocations(
            database.rows(
                "SELECT s.value, size, allocationTime, allocationTotalAllocated, releaseTime, "
                "releaseTotalAllocated, deviceId FROM OP_MEMORY JOIN STRING_IDS s ON s.id = name",
                "OP_MEMORY",
            )
        )
        for (rank,) in database.rows("SELECT rankId FROM RANK_DEVICE_MAP", "RANK_DEVICE_MAP"):
            trace.header["distributedInfo"] = {"rank": rank}
        for (name,) in database.rows("SELECT name FROM NPU_INFO", "NPU_INFO"):
            trace.header["deviceProperties"] = [{"name": name}]
        query = "SELECT timestampNs, freq FROM AICORE_FREQ WHERE freq > 0"
        trace.ascend.clock = sorted(
            (int(time), float(mhz)) for time, mhz in database.rows(query, "AICORE_FREQ")
        )
        _add_kernel_details(database, text, trace)
        _add_metadata(database, trace)
        trace.notes += dict.fromkeys(database.notes)
    return trace


class _Strings(dict[int | None, str]):
    def __missing__(self, key: int | None) -> str:
        return "N/A"


def _add_metadata(database: Database, trace: Trace) -> None:
    known = dict(database.rows("SELECT name, value FROM META_DATA", "META_DATA"))
    given = {key: json.loads(known[key]) for key in ascend_tables.METADATA_KEYS if key in known}
    ascend_tables.add_metadata(trace, given)
    if str(known.get("SCHEMA_VERSION_MAJOR", _KNOWN_SCHEMA)) != _KNOWN_SCHEMA:
        trace.notes.append(
            f"The database has schema {known['SCHEMA_VERSION_MAJOR']}, from a CANN release that "
            f"stepscope does not know. It is read as schema {_KNOWN_SCHEMA}."
        )


def _add_kernel_details(database: Database, text: _Strings, trace: Trace) -> None:
    counters: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    query = "SELECT globalTaskId, name, value FROM TASK_PMU_INFO"
    for task, name, value in database.rows(query, "TASK_PMU_INFO"):
        counters[task][text[name]] = value
    query = (
        "SELECT globalTaskId, startNs, endNs, opType, inputShapes, outputShapes, inputFormats, "
        "outputFormats, c.* FROM TASK JOIN COMPUTE_TASK_INFO c USING (globalTaskId)"
    )
    columns = "SELECT name FROM pragma_table_info('COMPUTE_TASK_INFO')"
    names = [name.lower() for (name,) in database.rows(columns)]
    for task, start, end, *cells in database.rows(query, "TASK", "COMPUTE_TASK_INFO"):
        row = dict(zip(names, cells[5:], strict=False)) | counters.pop(task, {})
        row |= zip(ascend_tables.SHAPES, map(text.__getitem__, cells), strict=False)
        row["aicore_time(us)"] = (row.get("aic_total_time") or 0) / 1000
        ascend_tables.add_kernel(trace.ascend, int(start), int(end) - int(start), row)


def _missing_tables(database: Database) -> str:
    wanted = {"TASK", "COMPUTE_TASK_INFO"} if "CANN_API" in database.tables else set()
    wanted |= {"COMMUNICATION_OP"} if "COMMUNICATION_TASK_INFO" in database.tables else set()
    return " and ".join(sorted(wanted - database.tables))


def _micro(nanoseconds: int | str) -> str:
    whole, part = divmod(int(nanoseconds), 1000)
    return f"{whole}.{part:03d}"


def _span(name: str, process: int, thread: int, start: Any, end: Any, **more: Any) -> ChromeEvent:
    return ChromeEvent(
        "X",
        name=name,
        pid=process,
        tid=thread,
        ts=_micro(start),
        dur=(int(end) - int(start)) / 1000,
        **more,
    )


def _flow(
    category: str, key: object, thread: int, start: Any, end: Any, to: int = 0
) -> list[ChromeEvent]:
    ends = (("s", thread, start), ("f", to, end))
    return [
        ChromeEvent(ph, category, "", _HOST, tid, _micro(at), id=f"{category}{key}")
        for ph, tid, at in ends
    ]


def _events(database: Database, text: _Strings) -> Iterator[ChromeEvent]:
    for process, name in _PROCESSES.items():
        yield ChromeEvent("M", name="process_name", pid=process, args=Arguments(name=name))
    yield from _on_the_host(database, text)
    yield from _on_the_device(database, text)


def _on_the_host(database: Database, text: _Strings) -> Iterator[ChromeEvent]:
    def raw(key: int | None) -> msgspec.Raw:
        return msgspec.Raw(b"" if key is None else msgspec.json.encode(text[key]))

    frames = defaultdict(list)
    query = "SELECT id, stack FROM PYTORCH_CALLCHAINS ORDER BY stackDepth"
    for chain, frame in database.rows(query, "PYTORCH_CALLCHAINS"):
        frames[chain].append(text[frame])
    query = (
        f"SELECT name, {_THREAD}, startNs, endNs, type, inputShapes, inputDtypes, "
        f"{'callchainId' if frames else 'NULL'} FROM PYTORCH_API"
    )
    for name, *place, kind, shapes, types, chain in database.rows(query, "PYTORCH_API"):
        if kind in _CATEGORIES:
            stack = msgspec.json.encode(";".join(frames[chain])) if chain in frames else b""
            arguments = Arguments(dims=raw(shapes), types=raw(types), stack=msgspec.Raw(stack))
            yield _span(text[name], _HOST, *place, cat=_CATEGORIES[kind], args=arguments)
    query = (
        f"SELECT sequenceNumber, fwdThreadId > 0, {_THREAD}, MAX(CAST(startNs AS INTEGER)) "
        "FROM PYTORCH_API WHERE sequenceNumber >= 0 GROUP BY 1, 2 ORDER BY 1, 2"
    )
    forward = {}
    for number, is_backward, thread, start in database.rows(query, "PYTORCH_API"):
        if not is_backward:
            forward[number] = thread, start
        elif number in forward:
            yield from _flow("fwdbwd", number, *forward[number], start, thread)
    query = f"SELECT name, type, {_THREAD}, startNs, endNs FROM CANN_API"
    for name, level, *place in database.rows(query, "CANN_API"):
        yield _span(("AscendCL@" if level == _ACL_LEVEL else "") + text[name], _CANN, *place)
    query = f"SELECT message, {_THREAD}, startNs, endNs FROM MSTX_EVENTS WHERE endNs > startNs"
    for name, *place in database.rows(query, "MSTX_EVENTS"):
        yield _span(text[name], _HOST, *place, args=Arguments(event_type="range"))


def _on_the_device(database: Database, text: _Strings) -> Iterator[ChromeEvent]:
    query = f"SELECT connectionId, {_THREAD}, startNs FROM CANN_API"
    submitted = {key: place for key, *place in database.rows(query, "CANN_API")}
    query = (
        f"SELECT c.connectionId, {_THREAD}, startNs FROM PYTORCH_API a "
        "JOIN CONNECTION_IDS c ON c.id = a.connectionId WHERE type = 50001"
    )
    called = {key: place for key, *place in database.rows(query, "PYTORCH_API", "CONNECTION_IDS")}

    def launched(event: ChromeEvent, connection: int, start: int) -> Iterator[ChromeEvent]:
        yield event
        for category, calls in (("async_npu", called), ("HostToDevice", submitted)):
            if connection in calls:
                thread, at = calls[connection]
                yield from _flow(category, start, thread, at, start)

    query = (
        "SELECT c.name, c.taskType, t.taskType, c.inputShapes, streamId, startNs, endNs, "
        "connectionId FROM TASK t LEFT JOIN COMPUTE_TASK_INFO c USING (globalTaskId)"
    )
    for name, core, task, shapes, *place, key in database.rows(query, "TASK", "COMPUTE_TASK_INFO"):
        # Only kernels have a name. Of the rest, only copies are work.
        if name is not None or "MEMCPY" in text[task]:
            known = text[shapes] != "N/A"
            dims = msgspec.Raw(msgspec.json.encode(text[shapes].strip('"')) if known else b"")
            kind = text[task] if text[core] == "N/A" else text[core]
            arguments = Arguments(task=kind.replace("KERNEL_AICPU", "AI_CPU"), dims=dims)
            event = _span(text[task if name is None else name], _HARDWARE, *place, args=arguments)
            yield from launched(event, key, place[1])
    query = "SELECT opName, groupName, startNs, endNs, connectionId FROM COMMUNICATION_OP"
    for name, *place, key in database.rows(query, "COMMUNICATION_OP"):
        yield from launched(_span(text[name], _HCCL, *place), key, place[1])
