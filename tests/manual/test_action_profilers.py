import cProfile
import pickle
import pstats
import re
import tracemalloc

import numpy as np
import pytest
from harness import ROOT, manifest_of, names, warm_python

from stepscope import AdvancedProfiler, BaseProfiler, PassThroughProfiler, Profiler
from stepscope.manual import profilers


def alpha():
    pass


def beta():
    pass


def calls(profiler):
    """By action: how often alpha and beta were called."""
    sections = (part.split("\n", 1) for part in profiler.summary().split("Profile stats for: ")[1:])
    pattern = r"^ +(\d+) .*\((alpha|beta)\)$"
    return {
        name: {function: int(count) for count, function in re.findall(pattern, text, re.M)}
        for name, text in sections
    }


@pytest.mark.parametrize("count", [1, 100, 50_000])
def test_statistics_agree_with_numpy(monkeypatch, count):
    durations = np.random.default_rng(count).lognormal(-5, 2, count)
    ticks = np.column_stack([np.zeros(count), durations]).ravel().tolist()
    monkeypatch.setattr(profilers, "perf_counter", iter(ticks).__next__)
    profiler = Profiler()
    for _ in durations:
        profiler.start("a")
        profiler.stop("a")
    stats = profiler.stats()["a"]
    assert stats[:3] == pytest.approx((count, durations.sum(), durations.mean()))
    true = np.percentile(durations, [50, 90, 99, 100], method="inverted_cdf")
    assert stats[3:] == pytest.approx(true, rel=0.008)
    assert pickle.loads(pickle.dumps(profiler)).stats()["a"] == stats


def test_memory_is_constant():
    profiler = Profiler()
    tracemalloc.start()
    try:
        for _ in range(200_000):
            profiler.start("a")
            profiler.stop("a")
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 400_000 and profiler.stats()["a"].count == 200_000


@pytest.mark.parametrize("make", [Profiler, AdvancedProfiler])
def test_unpaired_calls_and_exceptions(make):
    profiler = make()
    with pytest.raises(ValueError, match="'a' is already started"), profiler.profile("a"):
        profiler.start("a")
    with pytest.raises(ZeroDivisionError):
        list(profiler.profile_iterable((1 / n for n in (1, 0)), "b"))
    for name in "abc":
        with pytest.raises(ValueError, match=f"'{name}' is not started"):
            profiler.stop(name)


def test_an_iterable_is_timed_once_an_item_and_without_the_loop_body(monkeypatch):
    now, profiler = [0], Profiler()
    monkeypatch.setattr(profilers, "perf_counter", lambda: now[0])

    def slow_items():
        for item in range(3):
            now[0] += 1
            yield item

    for item in profiler.profile_iterable(slow_items(), "data"):
        now[0] += 100 + item
    assert profiler.stats()["data"][:2] == (3, 3)


def test_pass_through_and_subclasses(capsys):
    class Recording(BaseProfiler):
        start = stop = staticmethod(print)

    assert list(PassThroughProfiler().profile_iterable("xy", "a")) == ["x", "y"]
    assert PassThroughProfiler().describe() == ""
    with Recording().profile("a"):
        print("inside")
    assert capsys.readouterr().out.split() == ["a", "inside", "a"]


def test_an_outer_action_includes_the_inner_also_across_profilers():
    profiler, other = AdvancedProfiler(), AdvancedProfiler()
    for _ in range(2):
        with profiler.profile("outer"):
            alpha()
            with profiler.profile("inner"), other.profile("other"):
                beta()
            profiler.summary()
            alpha()
        alpha()
    assert calls(profiler) == {"outer": {"alpha": 4, "beta": 2}, "inner": {"beta": 2}}
    assert calls(other) == {"other": {"beta": 2}}


def test_actions_may_overlap():
    profiler = AdvancedProfiler()
    profiler.start("first")
    profiler.start("second")
    alpha()
    profiler.stop("first")
    beta()
    profiler.stop("second")
    assert calls(profiler) == {"first": {"alpha": 1}, "second": {"alpha": 1, "beta": 1}}


def test_the_users_own_cprofile_keeps_running(capfd):
    profiler = AdvancedProfiler()
    with cProfile.Profile() as theirs:
        for _ in range(2):
            with profiler.profile("a"):
                alpha()
    assert pstats.Stats(theirs).get_stats_profile().func_profiles["alpha"].ncalls == "2"
    assert calls(profiler) == {"a": {}}
    assert capfd.readouterr().err.count("another Python profiler") == 1


def test_output_file_and_line_limit(tmp_path, monkeypatch):
    profiler = pickle.loads(pickle.dumps(AdvancedProfiler(tmp_path / "new/out.txt", 1)))
    with profiler.profile("a"):
        alpha()
    assert profiler.describe() == (tmp_path / "new/out.txt").read_text()
    assert "to 1 due to restriction" in profiler.summary()
    monkeypatch.setenv("RANK", "3")
    assert profiler.describe() == (tmp_path / "new/out-rank3.txt").read_text()
    with pytest.raises(ValueError, match="output_filename"):
        AdvancedProfiler(tmp_path)
    with pytest.raises(ValueError, match=r"line_count_restriction is 2\.5"):
        AdvancedProfiler(line_count_restriction=2.5)


def test_a_cprofile_of_a_live_window(job, unharmed):
    trace = job.capture(active=3, cprofile=True)
    saved = trace.with_name(manifest_of(trace)["cprofile"])
    assert pstats.Stats(str(saved)).get_stats_profile().func_profiles["train_step"].ncalls == "3"
    assert "train_step" in saved.with_name("rank0.prof.txt").read_text()
    assert job.value("sys.getprofile() is None")

    trace = job.capture(cprofile=True, with_stack=True)
    assert manifest_of(trace)["cprofile"] is None and names(trace, "python_function")
    assert "cprofile is ignored" in job.log
    unharmed(job)


def test_the_example(tmp_path):
    output = warm_python((ROOT / "examples/action_profilers.py").read_text(), cwd=tmp_path).stdout
    assert re.search(r"^data +50 ", output, re.M) and "Profile stats for: forward" in output


def test_in_a_real_lightning_trainer(tmp_path):
    example = (ROOT / "examples/lightning_trainer.py").read_text()
    again = example.replace("(Profiler())", "(__import__('stepscope').AdvancedProfiler('out.txt'))")
    output = warm_python(example + again, cwd=tmp_path).stdout
    assert re.search(r"Strategy\.training_step +20 ", output)
    assert re.search(r"^ +20 .*\(training_step\)", (tmp_path / "out.txt").read_text(), re.M)
