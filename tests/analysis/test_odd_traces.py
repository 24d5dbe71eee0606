"""Traces as real profilers write them: damaged, of other vendors, merged, or with wrong times."""

import io
import json

import pytest
import traces
from harness import load_trace, python, shared_data
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stepscope.analysis import analyse
from stepscope.store import trace_json

STEP = traces.step(1, 10**9, 1000)


def at(offset):
    return 10**9 + offset


def device_of(tmp_path, *events):
    report = analyse(traces.write(tmp_path / "a.json", [STEP, *events]))
    return report.ranks[0].device, report.notes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("key-without-value", [{"communication_us": 600, "idle_us": 0}]),
        ("kernel-at-time-zero", [{"span_us": 900, "idle_us": 100}]),
        (
            "collective-deepep",
            [{"compute_us": 400, "communication_us": 300, "comm_overlap_pct": 25}],
        ),
        ("collective-oneccl", [{"compute_us": 400, "communication_us": 300}]),
        ("xpu", [{"median_launch_delay_us": 5}]),
        (
            "two-ranks-in-one-file",
            [
                {"compute_us": 200, "communication_us": 700, "comm_overlap_pct": 0},
                {"compute_us": 800, "communication_us": 100, "comm_overlap_pct": 0},
            ],
        ),
    ],
)
def test_known_values(name, expected):
    ranks = analyse(shared_data(f"failing/{name}.json")).ranks
    assert [d.rank for d in ranks] == list(range(len(expected)))
    assert [{key: getattr(d.device, key) for key in expected[0]} for d in ranks] == expected


def unescaped(name, value, between, count):
    """As Kineto writes it, in either of its layouts."""
    fields = ['"ph": "X"', '"cat": "cpu_op"', f'"name": "{name}"', '"pid": 1', '"tid": 1']
    arguments = f'"args": {{\n"Label": {value}, "Input Dims": [[3]]\n}}'
    events = [
        "{\n" + between.join([*fields, f'"ts": {1000 + 10 * n}', '"dur": 5', arguments]) + "\n}"
        for n in range(count)
    ]
    head = f'{{"note": {value},\n"distributedInfo": {{"rank": 3}},\n"traceEvents": [\n'
    return (head + ",\n".join(events) + f'\n],\n"traceName": {value} }}').encode()


ODD = st.text(st.sampled_from('"\\\n\t\x01,:{}[] aé'), max_size=12)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(ODD, ODD.map('"{}"'.format) | st.sampled_from(["", "nan", "-inf"]), st.booleans())
@example("}\n]", "", False)
def test_damage_costs_a_field_and_never_an_event(tmp_path_factory, name, value, one_line):
    text = unescaped(name, value, ", " if one_line else ",\n", 3)
    mended = json.loads(b"".join(trace_json.mend_json(io.BytesIO(text))))
    assert [event["ts"] for event in mended["traceEvents"]] == [1000, 1010, 1020]
    assert "\\" in name or {event["name"] for event in mended["traceEvents"]} == {name}
    (path := tmp_path_factory.getbasetemp() / "odd.json").write_bytes(text)
    (digest,) = analyse(path).ranks
    assert (digest.rank, [operator.count for operator in digest.operators]) == (3, [3])


@pytest.mark.parametrize("name", ["plain", '{"a": 1}, {"name": "b", "pid": 2}'])
def test_a_long_trace_is_mended_across_its_pieces_and_a_valid_one_stays(name):
    text = unescaped(name, "1", ", ", 9000)
    mended = b"".join(trace_json.mend_json(io.BytesIO(text)))
    assert [event["name"] for event in json.loads(mended)["traceEvents"]] == [name] * 9000
    assert (mended == text) == (name == "plain")


def test_a_field_of_the_wrong_type_costs_only_itself(tmp_path):
    kernel = traces.event("kernel", "gemm", at(0), 400, correlation="n/a", Bytes=1.5)
    assert device_of(tmp_path, kernel)[0].compute_us == 400


def test_the_trace_that_we_deliver_is_valid_json(launch):
    job = launch(r"""
        exec(compile("def twice(x): return x * 2", '{"kind": "made\\up"}\n', "exec"))
        def between_steps():
            with torch.profiler.record_function('say "hi"'):
                twice(torch.ones(1))
    """).started()
    trace = job.capture(active=2, with_stack=True)
    assert any("twice" in event.get("name", "") for event in load_trace(trace)["traceEvents"])
    assert any(operator.name.startswith("say") for operator in analyse(trace).operators)


def test_collectives_by_their_arguments_their_operator_and_their_name(tmp_path):
    told = traces.event("kernel", "k1", at(10), 10, 8, **{"Collective name": "allreduce"})
    operator = traces.event("cpu_op", "record_param_comms", at(20), 20)
    inside = [
        *traces.launch("k2", at(21), at(30), 20),
        *traces.launch("at::native::mul", at(30), at(50), 1),
    ]
    names = ["vllm::cross_device_reduce_1stage", "multimem_all_reduce_kernel"]
    named = [traces.event("kernel", name, at(100 * n), 40) for n, name in enumerate(names, 1)]
    fused = traces.event("kernel", "triton_poi_fused_all_reduce_add_0", at(300), 2)
    device, _ = device_of(tmp_path, told, operator, *inside, *named, fused)
    assert (device.communication_us, device.compute_us) == (110, 3)


def test_categories_go_by_their_role_and_an_unknown_one_gets_a_note(tmp_path):
    kinds = {"toy_kernel": 100, "toy_memcpy": 30, "toy_magic": 250}
    events = [traces.event(c, "x", at(300 * n), us) for n, (c, us) in enumerate(kinds.items())]
    device, (note,) = device_of(tmp_path, *events)
    assert (device.compute_us, device.memory_us) == (100, 30)
    assert '"toy_magic"' in note and "250 us" in note


def test_a_kernel_cannot_outlast_later_work_on_its_stream(tmp_path):
    events = [*traces.launch("a", at(1), at(10), 10**7), *traces.launch("b", at(20), at(110), 50)]
    device, notes = device_of(tmp_path, *events)
    assert device.span_us == 150 and "impossible length" in notes[0]


def test_one_process_with_two_devices(tmp_path):
    first, second = traces.launch("a", at(1), at(10), 200), traces.launch("b", at(9), at(20), 700)
    second[1]["pid"] = 5
    report = analyse(traces.write(tmp_path / "a.json", [STEP, *first, *second]))
    found = [(d.rank, d.device_id, d.device.compute_us) for d in report.ranks]
    assert found == [(0, 0, 200), (0, 5, 700)] and "holds 2 devices" in report.notes[0]


def test_of_another_tools_windows_the_newest_is_taken(tmp_path):
    for window, rank in [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2)]:
        start = 10**6 * (window + 1)
        events = [traces.step(10 * window, start, 500), traces.event("cpu_op", "a", start, 9)]
        traces.write(tmp_path / f"host_{rank}.{9 - window}.pt.trace.json", events, rank)
    report = analyse(tmp_path)
    assert [(digest.rank, digest.steps[0].step) for digest in report.ranks] == [(0, 10), (1, 10)]
    assert "newest of 2 windows" in report.notes[0] and "of rank 2." in report.notes[0]


def test_the_report_says_that_other_threads_are_missing(launch):
    job = launch("""
        from concurrent.futures import ThreadPoolExecutor
        pool, big = ThreadPoolExecutor(1), torch.ones(600, 600)
        def between_steps(): pool.submit(lambda: torch.tanh(big @ big)).result()
    """).started()
    notes = analyse(job.capture(active=8)).notes
    assert any("threads are missing" in note and "ThreadPoolExecutor" in note for note in notes)


def test_an_older_trace_has_a_backward_phase():
    phases = analyse(shared_data("traces/kineto-2021")).phases_us
    assert 1 < phases["backward"] / phases["forward"] < 2.5


@pytest.mark.long
def test_running_out_of_memory_is_a_message(tmp_path):
    path = traces.steady(tmp_path / "a.json", [1000] * 300_000)
    code = f"""
        import resource, sys, psutil, stepscope.cli.report
        room = psutil.Process().memory_info().vms + (8 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        sys.exit(stepscope.cli.main(["report", {str(path)!r}]))
    """
    done = python(code, check=False)
    assert done.returncode == 1 and "too little memory" in done.stderr
    assert "Traceback" not in done.stderr
