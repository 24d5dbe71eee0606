"""Each rule on evidence that was recorded from a real job: with its fault, and with a near miss."""

import json
import re

import msgspec
import pytest
import traces
from harness import cli
from recordings import NAMES, recording, report_on, unpack

from stepscope.analysis import analyse
from stepscope.analysis.digests import store_digest
from stepscope.analysis.report import kinds
from stepscope.store import samples
from stepscope.store.files import encode_document
from stepscope.store.samples import Frame, ThreadState

# By recording: its only finding's kind, and the function that it names.
FAULTS = {
    "metric": ("user_code", "accuracy"),
    "metric-run": ("user_code", "accuracy"),
    "metric-attach": ("user_code", "accuracy"),
    "tensor_metric": ("user_code", "nearest"),
    "tensor_metric-run": ("user_code", "nearest"),
    "logger": ("logging", "Remote.emit"),
    "checkpoint": ("checkpoint", "keep"),
    "evaluation": ("evaluation", "look"),
    "evaluation-run": ("evaluation", "look"),
    "evaluation-run/capture": ("evaluation", "look"),
    "evaluation-attach": ("evaluation", "look"),
    "misleading_names": ("user_code", "Uploader.forward"),
    "numpy_between_operators": ("user_code", "grow"),
    "dataset": ("data_loading", "Rows.__getitem__"),
    "workers": ("data_loading", "Rows.__getitem__"),
    "iterator": ("data_loading", "Shards.__next__"),
    "sampler": ("data_loading", "indices"),
    "worker_startup": ("worker_startup", "epochs"),
    "thread": ("waiting_for_thread", "produce"),
    "gil": ("gil_contention", "spin"),
    "gil-attach": ("gil_contention", "spin"),
    "tiny_operators": ("small_operators", "Cell.forward"),
    "tiny_operators-few": ("small_operators", "Cell.forward"),
    "python_in_model": ("python_in_model", "spin"),
    "forward_hook": ("hook", "watch"),
    "gradient_hook": ("hook", "watch"),
    "threads": ("too_many_threads", None),
    "neighbours": ("cpu_contention", None),
    "float64": ("costly_dtype", None),
    "anomaly_detection": ("debug_mode", None),
    "collections": ("garbage_collection", "<lambda>"),
    "recompilation": ("recompilation", "<lambda>"),
    "unfused_optimizer": ("unfused_optimizer", "main"),
    "leak": ("memory_leak", "leak.remember"),
    "leak/capture": ("memory_leak", "leak.remember"),
    "server-loop": ("user_code", "tokenize"),
    "server-queue": ("user_code", "tokenize"),
    "server-threads": ("user_code", "fetch_features"),
    "ranks-data-attach": ("data_loading", "Tokens.__getitem__"),
    "ranks-hang-attach": ("hang", "hold_a_lock"),
}
# These jobs also have a smaller cost, such as a sleep in their loop.
FIRST = {
    "hang": ("hang", "wait_for_a_lock"),
    "crash": ("crash", "upload"),
    "killed": ("killed", "upload"),
    "out_of_memory": ("out_of_memory", "upload"),
    "drift": ("slowdown", "upload"),
    "loop_in_the_loss": ("small_operators", "Loss.forward"),
    "shared_helper": ("user_code", "score"),
    "ddp-communication/capture": ("exposed_communication", None),
}
# A worker takes a tenth of this job's short steps to hand a batch over.
HANDING_OVER = "workers-near"
HEALTHY = [n for n in NAMES if n.startswith("none") or n.endswith("-near") if n != HANDING_OVER]


def named(report):
    return [(f.kind, f.where[0].function if f.where else None) for f in report.findings]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_the_only_finding(name):
    assert named(report_on(name)) == [FAULTS[name]]


@pytest.mark.parametrize("name", FIRST)
def test_a_fault_comes_first(name):
    assert named(report_on(name))[0] == FIRST[name]


@pytest.mark.parametrize("name", [*HEALTHY, "server-attach"])
def test_a_healthy_job_and_a_near_miss_have_no_finding(name):
    assert report_on(name).findings == [] and report_on(name).problems == []


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("indexing", "indexing_gradients", "unbind()"),
        ("embedding", "dense_embedding", "sparse=True"),
        ("one_by_one", "data_loading", "__getitems__"),
        ("compressed", "data_loading", "decompressed anew"),
        ("history-run", "user_code", "again for all earlier steps"),
    ],
)
def test_the_remedy_fits_the_cause(name, kind, words):
    assert words in next(f.remedy for f in report_on(name).findings[:2] if f.kind == kind)


@pytest.mark.parametrize("name", ["workers_in_pairs-run", "workers_in_pairs-run/capture"])
def test_a_loader_that_holds_up_every_second_step_is_part_of_the_step(name):
    report = report_on(name)
    (finding,) = report.findings
    # Two workers take 160 ms for a batch each.
    assert report.step_us == pytest.approx(80_000, rel=0.1)
    assert (finding.kind, finding.share_of) == ("data_loading", "step")


def test_workers_that_keep_up_cost_only_the_handing_over():
    (finding,) = report_on(HANDING_OVER).findings
    assert (finding.kind, finding.claim) == ("data_loading", "cost") and finding.share < 0.12
    assert "num_workers" not in finding.remedy


def test_a_steady_pause_and_a_slow_item_get_no_such_remedy():
    assert "earlier steps" not in report_on("evaluation-run").findings[0].remedy
    assert report_on("dataset").findings[0].remedy.startswith("Give the DataLoader workers")


def test_like_callers_of_one_slow_helper_are_all_named():
    found = [each for each in named(report_on("equal_callers")) if each[0] == "user_code"]
    assert sorted(found) == [("user_code", name) for name in ("poll", "push", "renew")]


def test_a_leak_has_its_rate():
    rate = re.search(r"by (\S+) KiB a step", report_on("leak").findings[0].summary)
    assert float(rate[1]) == pytest.approx(400_000 / 1024, rel=0.15)


@pytest.mark.parametrize("name", [*FAULTS])
def test_a_findings_kind_is_one_that_a_config_can_accept(name):
    assert {finding.kind for finding in report_on(name).findings} <= kinds()


@pytest.mark.parametrize("name", ["dataset", "iterator", "misleading_names", "shared_helper"])
def test_the_saving_is_the_planted_40_ms(name):
    assert report_on(name).findings[0].saving_us == pytest.approx(40_000, rel=0.15)


def test_a_shared_helper_is_in_the_call_path():
    *_, caller, helper = report_on("shared_helper").findings[0].call_path
    assert caller.startswith("score (") and helper.startswith("spin (")


def test_slow_workers_get_a_number():
    assert "Raise num_workers from 1 to about" in report_on("workers").findings[0].remedy


def test_one_collection_is_a_note_and_no_finding():
    report = report_on("one_collection")
    assert report.findings == [] and any("One garbage collection" in n for n in report.notes)


def test_an_evaluation_is_named_and_set_apart():
    report = report_on("evaluation")
    (apart,) = [step for step in report.ranks[0].steps if step.set_apart]
    assert report.step_us < apart.duration_us / 3
    assert any(f"Step {apart.step} took" in note and "in look" in note for note in report.notes)


def test_a_capture_tells_of_an_evaluation_that_is_too_short_for_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr("stepscope.analysis.thresholds.EVALUATION", 1)
    report = analyse(unpack("evaluation", tmp_path))
    assert report.findings == []
    assert any(re.match(r"Between the steps, look took \d\d% of", note) for note in report.notes)


@pytest.mark.parametrize(("throttled", "kind"), [(0.9, "cpu_throttling"), (0.1, "cpu_contention")])
def test_a_quota_is_blamed_for_the_time_that_it_holds_the_job_back(tmp_path, throttled, kind):
    path = unpack("neighbours", tmp_path) / "rank0.samples"
    stored = samples.read(path)
    stored.settings.quota_cores = 1
    for period in stored.periods:
        period.cpu.throttled = throttled * period.cpu.waiting
    path.write_bytes(encode_document(stored))
    assert named(analyse(path.parent)) == [(kind, None)]


@pytest.mark.parametrize("whole_steps", [0, 2])
def test_a_window_that_was_cut_in_a_stall(tmp_path, whole_steps):
    unpack(f"cut-{whole_steps}", tmp_path)
    (trace,) = tmp_path.glob("*/*.trace.json")
    report = analyse(trace)
    cut = report.ranks[0].unfinished_step
    assert (cut.step, cut.mostly_in) == (3 + whole_steps, "fetch") and 1e6 < cut.duration_us < 3e6
    assert [o.calls_per_step for o in report.operators if o.name == "fetch"] == [1]
    assert report.findings[0].where[0].function == "between_steps"
    (trace.parent / "rank0.samples").unlink()
    assert "Inconclusive. On rank 0 the window was cut" in cli("report", trace).stdout


def test_samples_by_the_clock_promise_no_saving_and_say_what_they_lack():
    report = report_on("metric-attach")
    assert report.findings[0].saving_us is None and "a step" not in report.findings[0].evidence
    assert {"host_sync", "slowdown", "crash"} <= set(report.not_looked_for)
    assert "user_code" not in report.not_looked_for
    assert any("waits for work" in note for note in report_on("server-attach").notes)


def test_attach_tells_the_ranks_at_fault():
    assert report_on("ranks-data-attach").findings[0].ranks == [1]
    (hang,) = report_on("ranks-hang-attach").findings
    assert hang.ranks == [2] and "Ranks 0-1" in hang.evidence
    assert (
        "Ranks 0-1 (innermost call last):"
        in cli("report", recording("ranks-hang-attach"), "--full").stdout
    )


def test_a_digest_alone_has_no_verdict_and_gives_the_same_findings(tmp_path):
    capture = unpack("metric", tmp_path)
    store_digest(capture / "rank0.pt.trace.json")
    for name in ("rank0.pt.trace.json", "rank0.samples"):
        (capture / name).unlink()
    expected, text = report_on("metric").findings, (capture / "rank0.digest").read_text()
    assert expected[0].remedy not in text and analyse(capture).findings == expected
    damaged = json.loads(text)
    damaged["sampled"]["stacks"] = damaged["sampled"]["stacks"][:400]
    (capture / "rank0.digest").write_bytes(msgspec.json.encode(damaged))
    assert "its stack samples are damaged" in " ".join(analyse(capture).notes)


def test_the_terminal_gives_the_call_path_and_the_page_a_link(browser, tmp_path):
    said = cli("report", recording("shared_helper"), "--html", tmp_path / "report.html").stdout
    assert re.search(r"Called as: main \(faulty.py:\d+\) > .*score .* > spin", said)
    page = browser(tmp_path / "report.html")

    def width(name):
        return page.find_element("css selector", f"#samples .frame[title^='{name}']").size["width"]

    before = width("score")
    page.find_element("partial link text", "score").click()
    assert width("score") > before


def on_a_device(folder, kernel_start_us):
    """Steps of 100 ms. The first 40 go to `metric`, and a kernel runs from then or before."""
    events, process = [], samples.Process(1, threads=[samples.SampledThread("MainThread", True)])
    main = Frame("main", "/job/train.py", 9, "__main__")
    backward = Frame("backward", "/site-packages/torch/autograd.py", 1, "torch.autograd")
    process.frames = [main, Frame("metric", "/job/train.py", 3, "__main__"), backward]
    process.stacks = [[0, 1], [0, 2]]
    for step in range(10):
        start = 100_000 * (step + 1)
        events += [traces.step(step, start, 100_000)]
        events += traces.launch(
            "gemm", start + kernel_start_us - 5, start + kernel_start_us, 99_990 - kernel_start_us
        )
        for at in range(5_000, 100_000, 10_000):
            process.threads[0].sample.append(len(process.time_ns))
            process.threads[0].stack.append(int(at > 40_000))
            process.threads[0].state.append(
                ThreadState.NATIVE if at > 40_000 else ThreadState.PYTHON
            )
            process.time_ns.append(1000 * (start + at))
            process.weight_us.append(10_000)
            process.step.append(step)
    period = samples.SampledSteps(True, 10**8, 11 * 10**8, 0, 10, samples.CpuUse(1, 1, 0, 1, None))
    settings = samples.Settings("CUDA", 1, 8, None, 1, {"float32": 9}, [], [])
    trace = traces.write(folder / "rank0.pt.trace.json", events)
    document = samples.Samples(samples.VERSION, process, [main], [period], [], [], [], settings)
    (folder / "rank0.samples").write_bytes(encode_document(document))
    return analyse(trace).findings


def test_host_time_counts_only_while_the_device_starves(tmp_path):
    assert on_a_device(tmp_path / "busy", 10) == []
    (starved,) = on_a_device(tmp_path / "starved", 40_000)
    assert str(starved.where[0]) == "metric (train.py:3)"
    assert starved.saving_us == pytest.approx(40_000, rel=0.1)


def test_the_next_model_of_a_sweep_is_no_slowdown():
    report = report_on("sweep")
    (change,) = report.run.changes
    assert change.new_optimizer and change.after_us > 2 * change.before_us
    assert {finding.claim for finding in report.findings} <= {"cost"}
    assert report.step_us == pytest.approx(change.after_us, rel=0.1)
    assert report.run.share("training") + report.run.share("start-up") > 0.98


def test_a_cost_that_grows_by_less_than_a_machine_swings_is_still_a_slowdown():
    assert named(report_on("growing-run"))[0] == ("slowdown", "spin")


def test_diff_fails_code_whose_long_steps_are_new():
    done = cli("diff", recording("steady"), recording("periodic"), "--fail-above", "5%")
    assert done.returncode == 1 and "count in the step time" in done.stdout


def test_a_slow_spell_that_is_over_hides_no_cost_of_every_step():
    found = named(report_on("behind_a_slow_spell-run"))
    assert found[0] == ("user_code", "accuracy") and "slowdown" in dict(found[1:])


def test_recomputation_has_a_row_and_is_not_the_last_modules():
    report = report_on("recomputed")
    rows = {row.kind: row.us for row in report.ledger.rows}
    assert 0.5 < rows["recomputation"] / rows["forward"] < 2
    dropout = next(each for each in report.ranks[0].modules if "Dropout" in each.name)
    assert dropout.backward_us < 3 * dropout.forward_us
