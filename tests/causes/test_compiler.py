"""What the watch reads of the real torch.compile."""

import pytest
import traces
from harness import shared_data
from simulated_run import CALL, LOOP, stored_run

from stepscope.analysis import analyse
from stepscope.store.job_facts import Compiler, GraphBreak
from stepscope.store.run_log import SampleKind
from stepscope.store.samples import Frame, ThreadState


def test_the_limit_its_guard_and_a_graph_break_are_on_record(launch):
    job = launch("""
        torch._dynamo.config.recompile_limit = 3
        @torch.compile(backend="eager", dynamic=False)
        def block(x):
            return x * 2
        @torch.compile(backend="eager")
        def logged(x):
            x = x + 1
            print(end="")
            return x.sin()
        last_step, pause = 12, 0.2
        between_steps = lambda: (block(torch.ones(step + 2)), logged(torch.ones(3)))
    """)
    assert job.wait() == 0
    report = analyse(job.control)
    (function,), (broken,) = report.compiler.functions, report.compiler.breaks
    assert (function.frame.function, function.count, function.is_at_the_limit) == ("block", 3, True)
    assert "'x' size mismatch at index 0" in function.guard
    assert (broken.frame.function, broken.frame.line) == ("logged", 9)
    said = [*(f.summary + f.remedy for f in report.findings), *report.notes]
    assert any("block (setup.py:3) has hit" in each and "dynamic=True" in each for each in said)


def test_a_library_that_starts_is_not_tiny_kernels():
    (finding,) = analyse(shared_data("failing/library-start-up.json")).findings
    assert finding.kind == "driver_calls" and "one-off cudaFree" in finding.summary


def test_allocations_in_every_step_are_not_a_start(tmp_path):
    events = []
    for number, start in enumerate((1000, 2000, 3000)):
        events += [
            traces.step(number, start, 1000),
            *traces.launch("add", start + 900, start + 910, 5),
        ]
        events += [traces.event("cuda_runtime", "cudaMalloc", start + 50, 800)]
    (finding,) = analyse(traces.write(tmp_path / "a.json", events)).findings
    assert finding.kind == "driver_calls" and "empty_cache" in finding.remedy
    assert "one-off" not in finding.summary


@pytest.mark.parametrize(("between_s", "kinds"), [(18, ["graph_break"]), (1, [])])
def test_a_graph_break_counts_for_the_python_between_the_graphs(tmp_path, between_s, kinds):
    forward = Frame("Gate.forward", "/job/model.py", 7, "model")
    enters = Frame(
        "_fn", "/site-packages/torch/_dynamo/eval_frame.py", 1, "torch._dynamo.eval_frame"
    )

    def fill(period, file, _):
        file.header.compiler = Compiler(breaks=(GraphBreak(forward, "a branch on a value"),))
        node = file.tree.node((*LOOP, CALL, forward, enters))
        period.samples[0] = node, SampleKind.ORDINARY_STEP, ThreadState.PYTHON, between_s * 10**6

    report = analyse(stored_run(tmp_path, fill))
    found = [f.kind for f in report.findings if f.kind == "graph_break"]
    said = [*(f.evidence for f in report.findings), *report.notes]
    assert found == kinds and any("Gate.forward (model.py:7) for" in each for each in said)
