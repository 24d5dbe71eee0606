"""A quick slice of the differential test. `benchmarks/soak.py` is the long form."""

import json
from importlib.util import find_spec

import pytest
from harness import long, warm_parent
from npu_harness import npu_variables

from differential.comparison import compare, guarded_parent
from differential.composition import Composition, compose

BACK_TO_BACK = {"active": 2, "repeat": 8, "sample_s": 0.05}
# Each has a range that is open at one close and ends while a later profiler runs.
STALE_RANGES = {
    "compiled step": {"compile": "step"},
    "task on another thread": {"traits": ("jit_task",)},
    "ranges around many steps": {"traits": ("long_ranges",)},
}


def same(composition, tmp_path, guarded_heap, windows):
    armed, differences = compare(composition, tmp_path, guarded_heap)
    assert differences == [] and armed.saved >= windows
    return armed


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 8))])
def test_a_composed_job_ends_the_same(tmp_path, guarded_heap, seed):
    same(compose(seed), tmp_path, guarded_heap, windows=4)


@pytest.mark.parametrize("seed", [1, *map(long, range(2, 6))])
def test_a_composed_job_on_a_device_ends_the_same(tmp_path, guarded_heap, simulated_device, seed):
    composition = compose(seed, "sim")
    composition.events[5] = "own_trace_hook"
    same(composition, tmp_path, guarded_heap, windows=4)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
def test_a_composed_job_on_torch_npu_ends_the_same(tmp_path, seed):
    """Its kernels compute nothing, so this compares endings and output, and not the numbers."""
    parent = guarded_parent(tmp_path, LD_LIBRARY_PATH=npu_variables()["LD_LIBRARY_PATH"])
    same(compose(seed, "npu"), tmp_path, parent, windows=4)
    parent.close()


@pytest.mark.parametrize("close", ["auto", long("stock")])
@pytest.mark.parametrize(
    "case", [long("compiled step"), "task on another thread", "ranges around many steps"]
)
def test_a_range_that_ends_in_a_later_window(tmp_path, guarded_heap, case, close):
    requests = {3: BACK_TO_BACK | {"close": close, "profile_memory": True}}
    same(Composition(requests, 22, **STALE_RANGES[case]), tmp_path, guarded_heap, windows=2)


def test_a_range_of_the_jobs_profiler_that_ends_in_our_window(tmp_path, guarded_heap):
    events = {2: "own_profiler_with_an_open_range"}
    same(Composition({3: BACK_TO_BACK}, 10, events), tmp_path, guarded_heap, windows=2)


@pytest.mark.long
def test_a_stall_and_a_fatal_signal_end_the_same(tmp_path, guarded_heap):
    requests = {3: {"active": 2, "profile_memory": True}}
    traits = ("ddp", "persistent_workers")
    composition = Composition(requests, 40, {30: "stall"}, traits, ending="segfault")
    same(composition, tmp_path, guarded_heap, windows=2)


def test_sends_work_before_in_and_after_a_window(tmp_path, guarded_heap):
    events = dict.fromkeys((2, 5, 15), "send_and_receive")
    composition = Composition({3: {"active": 4, "sample_s": 0}}, 17, events, ("ddp",))
    same(composition, tmp_path, guarded_heap, windows=2)


@pytest.mark.parametrize("config", [{"start_step": 10**6}, BACK_TO_BACK | {"repeat": 0}])
def test_no_signal_is_lost(tmp_path, guarded_heap, config):
    composition = Composition({1: config}, 8, dict.fromkeys((4, 5, 6), "signals"))
    armed = same(composition, tmp_path, guarded_heap, windows="repeat" in config)
    assert armed.output[0].count("signals lost 0") == 3


@pytest.mark.parametrize(
    "event",
    [
        "own_profiler_on_a_thread",
        long("own_profiler_in_backward"),
        long("legacy_profiler"),
        long("own_cprofile"),
        long("own_profile_hook"),
        long("swap_tensors"),
        long("pickle_optimizer"),
        "fork",
        long("interpreter_settings"),
        long("own_fault_handler"),
        pytest.param("caught_exit", marks=pytest.mark.thorough),
    ],
)
def test_the_jobs_own_tools_work_in_and_between_windows(tmp_path, guarded_heap, event):
    config = {"active": 3, "repeat": 4, "with_stack": True, "record_shapes": True}
    composition = Composition({3: config}, 20, dict.fromkeys((2, 7, 12), event))
    same(composition, tmp_path, guarded_heap, windows=2)


NUMERICS = {
    3: {"numerics": True, "save_tensors": True, "active": 3, "repeat": 2},
    11: {"numerics": "watch"},
}
WITH_NUMERICS = {
    "amp": {"traits": ("amp", "scaler", "clipping", "accumulation", "checkpointing")},
    "ddp": {"traits": ("ddp", "clipping", "accumulation", "checkpointing")},
    "fsdp2": {"traits": ("ddp", "fsdp", "clipping")},
    "compiled model": {"compile": "model", "traits": ("clipping", "checkpointing")},
    "compiled step": {"compile": "step", "traits": ("clipping",)},
    "a device": {"device": "sim", "traits": ("amp", "clipping", "training_thread")},
}


@pytest.mark.parametrize("case", [c if c == "amp" else long(c) for c in WITH_NUMERICS])
def test_a_look_at_the_values_changes_nothing(tmp_path, guarded_heap, simulated_device, case):
    events = {4: "fused_evaluation", 5: "transforms", 7: "swap_tensors", 8: "fork", 9: "checkpoint"}
    events |= {13: "fused_evaluation", 14: "transforms", 15: "fork", 19: "compilations"}
    events |= {16: "warnings_and_traces"} | ({17: "compiled_backward"} if case == "ddp" else {})
    if case == "fsdp2":
        del events[7]
    same(Composition(NUMERICS, 20, events, **WITH_NUMERICS[case]), tmp_path, guarded_heap, 3)
    found = [json.loads(path.read_text()) for path in tmp_path.glob("**/numerics.json")]
    assert all(not each["notes"] for each in found)
    assert case == "compiled step" or all(each["backward_passes"] for each in found)


WINDOWS = {3: {"active": 2, "repeat": 3, "every": 5, "sample_s": 0.05}}
IDLE = {1: {"start_step": 10**6, "hang_s": 1}}
# Each has ended a job differently, or is a fault of the monitor's. With the windows that it saves.
HAZARDS = {
    "an address limit": (Composition(IDLE, 20, {15: "large_allocation"}, ("address_limit",)), 0),
    "finalisers": (Composition(IDLE, 310, {2: "finalisers"}), 0),
    "finalisers in windows": (
        Composition({3: {"active": 20, "repeat": 5, "sample_s": 0.2}}, 310, {2: "finalisers"}),
        3,
    ),
    "a fork": (Composition(IDLE, 9, {5: "fork_warning"}), 0),
    "gevent": (Composition(WINDOWS, 20, traits=("gevent",)), 2),
    "eventlet": (Composition(WINDOWS, 20, traits=("eventlet",)), 2),
    "SIGTERM under gevent": (
        Composition(IDLE, 9, {5: "unhandled_sigterm"}, ("gevent",), ending="killed"),
        0,
    ),
    "pickling": (Composition(WINDOWS, 20, dict.fromkeys((2, 4, 6), "pickled_functions")), 2),
    "scripting": (Composition(WINDOWS, 20, dict.fromkeys((2, 4, 6), "scripted_backward")), 2),
    "starved threads": (Composition(IDLE, 30, {25: "starved_threads"}), 0),
    "a killed monitor": (Composition(WINDOWS, 20, {4: "kill_the_monitor"}, ("ddp",)), 4),
    "a stopped monitor": (Composition(WINDOWS, 20, {4: "stop_the_monitor", 9: "stall"}), 2),
    "no monitor": (Composition({}, 20, traits=("no_monitor",), ending="exception"), 0),
}


QUICK_HAZARDS = (
    "an address limit",
    "a fork",
    "gevent",
    "pickling",
    "a killed monitor",
    "no monitor",
)


@pytest.mark.parametrize("name", [n if n in QUICK_HAZARDS else long(n) for n in HAZARDS])
def test_a_hazard_changes_nothing(tmp_path, guarded_heap, name):
    composition, windows = HAZARDS[name]
    for library in {"gevent", "eventlet"} & {*composition.traits}:
        if find_spec(library) is None:
            pytest.skip(f"needs {library}")
    # The guarded heap never gives address space back.
    parent = warm_parent() if "address_limit" in composition.traits else guarded_heap
    same(composition, tmp_path, parent, windows)


@pytest.mark.parametrize("case", [*map(long, STALE_RANGES), "events"])
def test_a_processor_with_no_gate_gets_a_window_by_the_clock(tmp_path, guarded_heap, case):
    events = {5: "fork", 9: "own_profiler", 12: "swap_tensors", 15: "signals"}
    options = STALE_RANGES.get(case, {"events": events})
    composition = Composition({3: BACK_TO_BACK | {"with_stack": True}}, 24, **options)
    composition.traits += ("unproved",)
    same(composition, tmp_path, guarded_heap, windows=4)
    manifest = json.loads(next(tmp_path.glob("**/rank0.manifest")).read_text())
    assert manifest["backend"] == "clock" and "has not been proved" in manifest["warnings"][0]
