"""Reads Nsight Systems' SQLite export, by turning its rows into the events of a Kineto trace."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from stepscope.analysis.model.trace import Trace
from stepscope.analysis.read.chrome import Arguments, ChromeEvent, ChromeReader
from stepscope.analysis.read.json_stream import NotATrace
from stepscope.analysis.read.sqlite_file import Database, opened
from stepscope.errors import StepscopeError

_OF_CUDA = "CUPTI_ACTIVITY_KIND_"
# An event may begin before the session does, and a time below 0 would count as damaged.
_LEAD_NS = 10**12
# Push and pop, and start and end.
_RANGES = 59, 60
_COPIES = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP"}
_MEMORY = {0: "Pageable", 1: "Pinned", 2: "Device", 4: "Managed"}
# torch's emit_nvtx puts these after an operator's name.
_OF_AN_OPERATOR = re.compile(r", (seq|op_id|sizes) = .*", re.DOTALL)
_STEP = re.compile(r"(?:train(?:ing)?[ _])?(?:step|iter|iteration|batch)[ _#:=]*(\d{1,18})", re.I)
_VERSION = re.compile(r"(_ptsz|_ptds|_v\d+)+$")


def read(path: Path) -> list[Trace]:
    with opened(path) as database:
        if "StringIds" not in database.tables:
            raise NotATrace("it is no export of Nsight Systems")
        text = dict(database.rows("SELECT id, value FROM StringIds"))
        traces = ChromeReader.of_events(_events(database, text)).finish(by_device=True)
        if not len(traces[0].host) and not len(traces[0].device):
            why = "it has no NVTX ranges, CUDA calls or kernels. Record with --trace=cuda,nvtx"
            raise StepscopeError(" ".join(database.notes[:1]).rstrip(".") or why)
        header: dict[str, object] = {}
        query = "SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME"
        for (epoch_ns,) in database.rows(query, "TARGET_INFO_SESSION_START_TIME"):
            header["baseTimeNanoseconds"] = epoch_ns - _LEAD_NS
        for (name,) in database.rows("SELECT name FROM TARGET_INFO_GPU", "TARGET_INFO_GPU"):
            header["deviceProperties"] = [{"name": name}]
        for trace in traces:
            trace.header = header
            trace.notes += dict.fromkeys(database.notes)
    return traces


def _process(global_id: int) -> int:
    # Such an id has a thread in its lowest 24 bits, and its process in the next.
    return global_id >> 24 & 0xFFFFFF


def _span(category: str, name: str, where: str, track: int, start: int, end: int) -> ChromeEvent:
    return ChromeEvent(
        "X", category, name, where, track, (start + _LEAD_NS) / 1000, (end - start) / 1000
    )


def _linked(event: ChromeEvent, global_id: int, correlation: int | None) -> ChromeEvent:
    # Each process counts its own launches.
    if correlation is not None:
        event.args = Arguments(correlation=_process(global_id) << 32 | correlation)
    return event


def _events(database: Database, text: dict[int, str]) -> Iterator[ChromeEvent]:
    yield from _on_the_device(database, text)
    query = f"SELECT nameId, globalTid, start, end, correlationId FROM {_OF_CUDA}RUNTIME"
    for name, thread, start, end, link in database.rows(query, f"{_OF_CUDA}RUNTIME"):
        where = f"[{_process(thread)}]", thread
        yield _linked(_span("cuda_runtime", _call(text[name]), *where, start, end), thread, link)
    query = (
        "SELECT text, textId, globalTid, start, end FROM NVTX_EVENTS "
        f"WHERE eventType IN {_RANGES} AND end IS NOT NULL"
    )
    for own, registered, thread, start, end in database.rows(query, "NVTX_EVENTS"):
        name, count = _OF_AN_OPERATOR.subn("", own or text.get(registered, ""))
        name = f"ProfilerStep#{step[1]}" if (step := _STEP.fullmatch(name)) else name
        category = "cpu_op" if count and not step else "user_annotation"
        yield _span(category, name, f"[{_process(thread)}]", thread, start, end)


@lru_cache(1024)
def _call(name: str) -> str:
    return _VERSION.sub("", name)


def _on_the_device(database: Database, text: dict[int, str]) -> Iterator[ChromeEvent]:
    for table, category, naming in (
        ("KERNEL", "kernel", "demangledName"),
        ("GRAPH_TRACE", "kernel", "'CUDA graph'"),
        ("MEMCPY", "gpu_memcpy", "copyKind, srcKind, dstKind"),
        ("MEMSET", "gpu_memset", "'Memset'"),
    ):
        query = (
            f"SELECT globalPid, deviceId, streamId, start, end, correlationId, {naming} "
            f"FROM {_OF_CUDA}{table} ORDER BY deviceId"
        )
        for pid, device, stream, start, end, link, *kind in database.rows(query, _OF_CUDA + table):
            name = _copy(*kind) if table == "MEMCPY" else text.get(kind[0], str(kind[0]))
            where = f"[{_process(pid)}] GPU {device}", stream
            yield _linked(_span(category, name, *where, start, end), pid, link)


def _copy(kind: int, source: int, destination: int) -> str:
    ends = " -> ".join(_MEMORY.get(each, "Unknown") for each in (source, destination))
    return f"Memcpy {_COPIES.get(kind, 'other')} ({ends})"
