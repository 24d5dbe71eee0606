"""The figures, checked against HolisticTraceAnalysis, torch and Ascend's own tools."""

import gzip
import json
import math
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import traces
from harness import load_trace, shared_data, warm_python
from hypothesis import given
from hypothesis import strategies as st

from stepscope.analysis import analyse
from stepscope.analysis.model import timeline
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.trace import Events
from stepscope.analysis.read import json_stream
from stepscope.errors import StepscopeError

JOBS = (
    "alexnet cpu-only diff-control diff-test h100-qwen mi300-resnet nanoseconds no-rank two-ranks"
)


def as_holistic_trace_analysis_sees_it(folder, copy):
    """It drops kernels launched before the recording, and rounds the rest inwards to whole µs."""
    trace = load_trace(next(folder.glob("*.gz")))
    events = trace["traceEvents"]
    launched = {e["args"]["correlation"] for e in events if e.get("cat") == "cuda_runtime"}
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            start, end = math.ceil(event["ts"]), math.floor(event["ts"] + event["dur"])
            event |= {"ts": start, "dur": max(end - start, 0)}
            event["ph"] = "X" if event["args"]["correlation"] in launched else "dropped"
    return traces.write(copy, events, trace["distributedInfo"]["rank"])


@pytest.mark.parametrize("name", JOBS.split())
def test_real_traces_agree_with_holistic_trace_analysis(name, tmp_path):
    theirs = json.loads(shared_data("kineto/hta-0.5.0.json").read_text())[name]
    path = shared_data(f"kineto/{name}")
    if name in ("diff-test", "nanoseconds"):
        path = as_holistic_trace_analysis_sees_it(path, tmp_path / "trace.json")
    report = analyse(path)
    assert report.problems == [] and report.operators
    for step in (step for digest in report.ranks for step in digest.steps):
        assert sum(step.phases_us.values()) == pytest.approx(step.duration_us, abs=0.01)
    devices = {digest.rank: digest.device for digest in report.ranks}
    assert (None in devices.values()) == (name in ("cpu-only", "no-rank"))
    for row in theirs.get("comm_comp_overlap", []):
        ours = getattr(devices[row["rank"]], "comm_overlap_pct", None)
        expected = row["comp_comm_overlap_pctg"]
        assert ours == (expected and pytest.approx(expected, rel=0.01))
    if isinstance(theirs.get("temporal_breakdown"), list):
        for row in theirs["temporal_breakdown"]:
            ours = devices[row["rank"]]
            assert ours.span_us == pytest.approx(row["kernel_time(us)"], rel=0.01)
            assert ours.compute_us == pytest.approx(row["compute_time(us)"], rel=0.01)
            assert ours.idle_us == pytest.approx(row["idle_time(us)"], rel=0.01)


def test_ascend_agrees_with_its_own_overlap_analysis():
    path = shared_data("ascend/trace_view.json")
    theirs = Counter()
    for event in json.loads(path.read_text()):
        theirs[event["name"]] += event.get("dur", 0)
    ours = analyse(path).ranks[0].device
    assert ours.compute_us == pytest.approx(theirs["Computing"], rel=0.01)
    assert ours.idle_us + ours.memory_us == pytest.approx(theirs["Free"], rel=0.01)


def test_an_ascend_result_folder(tmp_path):
    result = tmp_path / "worker_20240102_ascend_pt"
    output = result / "ASCEND_PROFILER_OUTPUT"
    result.mkdir()
    with pytest.raises(StepscopeError, match="not parsed yet"):
        analyse(tmp_path)
    output.mkdir()
    (result / "profiler_info_5.json").write_text("{}")
    shutil.copy(shared_data("ascend/trace_view.json"), output)
    (output / "kernel_details.csv").write_text(
        'Name,Start Time(us),Duration(us),Input Shapes\nCast,"1704161511433816.104\t",188,"""8,3"""'
    )
    report = analyse(tmp_path)
    assert [digest.rank for digest in report.ranks] == [5] and report.kernels[0].shapes == "8,3"
    (output / "trace_view.json").write_text('[{"ph": "X", "na')
    assert "trace_view.json: it is cut short" in analyse(tmp_path).notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_kernel_details_as_a_spreadsheet_saves_it(tmp_path, encoding):
    plain = "Name,Start Time(us),Duration(us)\nAdd,10.5,2.25\nMul,20,1\n"
    (tmp_path / "a.csv").write_text(plain)
    saved = plain.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    (tmp_path / "b.csv").write_bytes(saved.encode(encoding))
    assert analyse(tmp_path / "a.csv").kernels == analyse(tmp_path / "b.csv").kernels
    assert analyse(tmp_path / "b.csv").ranks[0].device.compute_us == 3.25


def test_operator_totals_agree_with_key_averages(tmp_path):
    code = """
        import json, torch
        model = torch.nn.TransformerEncoderLayer(32, 2, 64)
        optimizer = torch.optim.AdamW(model.parameters())
        with torch.profiler.profile(record_shapes=True) as profiler:
            for _ in range(3):
                model(torch.randn(8, 2, 32)).sum().backward()
                optimizer.step()
        profiler.export_chrome_trace("trace.json")
        rows = profiler.key_averages()
        print(json.dumps({r.key: [r.count, r.self_cpu_time_total, r.cpu_time_total] for r in rows}))
    """
    theirs = json.loads(warm_python(code, cwd=tmp_path).stdout)
    ours = {o.name: [o.count, o.self_us, o.total_us] for o in analyse(tmp_path).ranks[0].operators}
    assert len(theirs) > 50 and ours.keys() == theirs.keys()
    for name, figures in theirs.items():
        assert ours[name] == pytest.approx(figures, rel=0.001, abs=0.1), name


def test_shapes_source_lines_and_what_holds_the_memory(launch):
    job = launch("between_steps = lambda: (torch.ones(1024, 1024) @ torch.ones(1024, 512)).sum()")
    trace = job.started().capture(
        active=2, with_stack=True, record_shapes=True, profile_memory=True
    )
    report = analyse(trace)
    operators = {operator.name: operator for operator in report.operators}
    assert operators["aten::mm"].shapes == "[[1024,1024],[1024,512]]"
    assert operators["aten::addmm"].source.endswith("train_step")
    (peak,) = report.ranks[0].memory
    assert peak.peak_bytes == pytest.approx(8 << 20, rel=0.01)
    assert [(h.name.split()[0], h.bytes >> 20) for h in peak.holders[:2]] == [
        ("aten::ones", 6),
        ("aten::matmul", 2),
    ]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: gzip.compress(text)[:-30], "cut short"),
        (lambda text: gzip.compress(text)[:20] + bytes(range(200)), "gzip"),
        (lambda text: b"", "empty"),
        (lambda text: b"\0" * 100, "not JSON"),
        (lambda text: text.decode().encode("utf-16"), "UTF-16"),
        (lambda text: b'{"traceEvents": []}', "no operators"),
    ],
)
def test_a_damaged_trace_is_named_and_the_others_are_reported(tmp_path, damage, cause):
    good = traces.steady(tmp_path / "rank0.json", [1000] * 20)
    (tmp_path / "rank1.json").write_bytes(damage(good.read_bytes()))
    (tmp_path / "profiler_config.json").write_text('{"active": 1}')
    report = analyse(tmp_path)
    assert len(report.ranks) == 1 and report.step_us == 1000
    (problem,) = report.problems
    assert "rank1.json" in problem and cause in problem


@pytest.mark.parametrize("batch_bytes", [64, 1000, 1 << 20])
@pytest.mark.parametrize(
    "name", [b"bad \xff\xfe byte", b"bell\x07 and\nline", b'a "quoted" word', rb"}, {\"ph\": ]"]
)
def test_names_as_real_profilers_write_them(tmp_path, monkeypatch, name, batch_bytes):
    monkeypatch.setattr(json_stream, "_BATCH_BYTES", batch_bytes)
    path = traces.steady(tmp_path / "trace.json", [1000] * 30, "NAME")
    text = path.read_bytes().replace(b"NAME", name).replace(b"{}", b'{"bandwidth": inf}')
    path.write_bytes(b"\xef\xbb\xbf" + text)
    report = analyse(path)
    assert [(o.calls_per_step, o.self_us_per_step) for o in report.operators] == [(1, 900)]
    assert len(report.ranks[0].steps) == 30 and report.notes == []


@pytest.mark.parametrize(
    "name",
    [
        "ascend-results/text-level1/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json",
        "traces/eight-h100/rank3.json.gz",
        "traces/kineto-2021/trace.json.gz",
        "traces/mi300-modules/trace.json.gz",
    ],
)
def test_a_trace_that_is_read_in_pieces_gives_the_same_report(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_stream, "_SHORTEST_PIECE", 1000)
    text, path = shared_data(name).read_bytes(), tmp_path / "trace.json"
    path.write_bytes(gzip.decompress(text) if name.endswith(".gz") else text)
    assert len(json_stream.pieces(path, 3)) == 3
    assert analyse(path, processes=3).to_dict() == analyse(path).to_dict()


def test_damage_in_a_later_piece_is_told_as_in_a_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "_SHORTEST_PIECE", 1000)
    path = traces.steady(tmp_path / "trace.json", [1000] * 60)
    start, _, end = (text := path.read_bytes()).rpartition(b'"ts": ')
    path.write_bytes(start + b'"ts": -' + end)
    assert len(json_stream.pieces(path, 3)) == 3
    assert any("1 damaged event" in note for note in analyse(path, processes=3).notes)
    path.write_bytes(text[:-100])
    with pytest.raises(StepscopeError, match="cut short"):
        analyse(path, processes=3)


def test_mangled_traces_give_a_report_or_a_cause(tmp_path):
    events = [traces.step(0, 1000, 500), traces.event("cpu_op", "aten::mm", 1001, 50)]
    events += [*traces.launch("gemm", 1002, 1010, 90), *traces.launch("ncclKernel", 1100, 1110, 9)]
    events += [{"ph": "i", "name": "[memory]", "ts": 1003, "args": {"Bytes": 8, "Addr": 1}}]
    path, generator = traces.write(tmp_path / "trace.json", events), random.Random(0)
    words, seen = path.read_bytes().split(b" "), Counter()
    odd = b'null, -1, 0, 1e300, "x", [], {}, 99999999999999999999999, "ts": "dur": ] \xff'.split()
    for _ in range(200):
        mangled = list(words)
        for _ in range(generator.randint(1, 3)):
            mangled[generator.randrange(len(words))] = generator.choice(odd)
        path.write_bytes(b" ".join(mangled))
        try:
            json.dumps(analyse(path).to_dict(), allow_nan=False)
            seen["report"] += 1
        except StepscopeError:
            seen["cause"] += 1
    assert seen["report"] > 30 and seen["cause"] > 3


pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=8)


def moments(spans):
    return {t for start, end in zip(spans.start, spans.end, strict=True) for t in range(start, end)}


@given(pairs, pairs)
def test_spans_behave_as_sets(first, second):
    a, b = (Spans.of([s for s, _ in each], [e for _, e in each]) for each in (first, second))
    assert moments(a) == {t for start, end in first for t in range(start, end)}
    assert moments(a | b) == moments(a) | moments(b)
    assert moments(a & b) == moments(a) & moments(b)
    assert moments(a - b) == moments(a) - moments(b)
    assert a.within(b).sum() == len(moments(a) & moments(b))


@given(st.recursive(st.just([]), lambda trees: st.lists(trees, max_size=5), max_leaves=40))
def test_the_call_tree_is_recovered(tree):
    rows, clock = [], [0]

    def visit(children, parent):
        index = len(rows)
        rows.append([clock[0], 0, parent])
        clock[0] += 3
        for child in children:
            visit(child, index)
        rows[index][1] = clock[0]

    visit(tree, -1)
    start, end, parent = np.array(rows).T
    assert timeline.find_parents(Events(start, end, track=start * 0)).tolist() == parent.tolist()


def test_launches_whose_kernels_were_dropped_get_a_note(tmp_path):
    pairs = [traces.launch("gemm", at, at + 5, 10) for at in range(1000, 3000, 20)]
    events = [traces.step(0, 1000, 2000), *(launch for launch, _ in pairs)]
    whole = traces.write(tmp_path / "a.json", [*events, *(kernel for _, kernel in pairs)])
    short = traces.write(tmp_path / "b.json", [*events, *(kernel for _, kernel in pairs[:60])])
    assert analyse(whole).notes == []
    assert "40 of 100 launches have no kernel" in analyse(short).notes[0]
