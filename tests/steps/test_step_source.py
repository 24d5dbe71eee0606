import json
import os

import pytest
import torch
from harness import TESTS, python, steps_in, warm_python, write_config

from stepscope.job.hooks.global_step import steps_taken

STEPS = {
    "signature_and_result": 1,
    "pickled": 5,
    "idle_deep_copy": 5,
    "loaded_state": 5,
    "resumed_by_dcp": 2,
    "warmed_up_from_zero": 1,
    "scheduled": 5,
    "scaled": 3,
    "subclass": 4,
    "failing_step": 1,
    "gan": 12,
    "gan_with_five_critic_steps": 6,
    "last_never_steps": 4,
    "last_stops_stepping": 25,
    "one_after_another": 9,
    "in_backward": 12,
    "compiled": 12,
    "compiled_method": 12,
    "compiled_as_one_graph": 0,
}


def test_optimizers_behave_as_without_us_and_tick_once_a_step(tmp_path):
    def run(**environ):
        code = f"""
            import runpy, sys
            sys.argv[1:] = {list(STEPS)}
            runpy.run_path({str(TESTS / "jobs/optimizer_cases.py")!r}, run_name="__main__")
        """
        return json.loads(warm_python(code, **environ).stdout)

    armed, bare = run(PROF_CONFIG_PATH=str(tmp_path)), run()
    assert {case: armed[case]["seen"] for case in STEPS} == {
        case: bare[case]["seen"] for case in STEPS
    }
    assert {case: armed[case]["steps"] for case in STEPS} == STEPS
    assert armed["gan_with_five_critic_steps"]["driver"].startswith("SGD")
    assert armed["last_stops_stepping"]["driver"].startswith("Adam")


def test_a_step_that_megatron_skips_counts_after_mindspeed_has_replaced_its_method(tmp_path):
    (module := tmp_path / "megatron/core/optimizer/optimizer.py").parent.mkdir(parents=True)
    module.write_text("class ChainedOptimizer:\n    def step(self): self.optimizer.step()")
    code = """
        import torch
        from megatron.core.optimizer.optimizer import ChainedOptimizer
        from stepscope.job.step_counter import counter

        ChainedOptimizer.step = lambda self, overflow: overflow or self.optimizer.step()
        chained = ChainedOptimizer()
        chained.optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
        for overflow in (False, True, True, False):
            chained.step(overflow)
        print(counter.count)
    """
    assert warm_python(code, PROF_CONFIG_PATH=tmp_path, PYTHONPATH=tmp_path).stdout == "4\n"


def test_a_torch_with_only_the_older_hook_is_patched_there(tmp_path):
    code = """
        from stepscope.job.step_counter import counter
        from stepscope.job.hooks.optimizer import hook_optimizers
        import torch

        class Optimizer:
            def __init__(self):
                self._hook_for_profile()
            def _hook_for_profile(self):
                pass
            def step(self):
                pass

        hook_optimizers(Optimizer)
        optimizer = Optimizer()
        optimizer.step(), optimizer.step()
        print(counter.count)
    """
    assert warm_python(code).stdout.strip() == "2"


def traces(folder):
    return [steps_in(path) for path in sorted(folder.glob("*/rank0.pt.trace.json"))]


def test_a_loop_with_no_optimizer(tmp_path):
    write_config(tmp_path / "control", {"start_step": 1003, "active": 2})
    (tmp_path / "other.json").write_text('{"active": 3}')
    code = """
        import stepscope, torch
        stepscope.init("control")
        stepscope.set_state({"cur_step": 1000})
        for step in range(1000, 1020):
            if step == 1010:
                stepscope.start("other.json")
                stepscope.start()
            torch.ones(2).sum()
            stepscope.step()
    """
    assert "a window is already open" in warm_python(code, cwd=tmp_path).stderr
    assert traces(tmp_path) == [[1003, 1004], [1010, 1011, 1012]]


def test_steps_by_hand_replace_the_optimizers(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": 5, "active": 2})
    job = launch("import stepscope; between_steps = stepscope.step; last_step = 10")
    assert job.wait() == 0
    assert (job.status()["step"], job.status()["driver"]) == (10, "stepscope.step()")
    assert traces(tmp_path) == [[5, 6]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("start()", "call stepscope.init(path) first"),
        ("set_state({'cur_step': -1})", "N >= 0"),
        ("set_state(5)", "got 5"),
        ("init('')", "the path is empty"),
        ("init('a'); stepscope.init('b')", "b is not watched"),
        ("init('a'); stepscope.start('missing.json')", "No such file or directory: missing.json"),
    ],
)
def test_bad_arguments_are_reported_and_never_raised(tmp_path, call, message):
    assert (
        message
        in python(f"import stepscope; stepscope.{call}; stepscope.step()", cwd=tmp_path).stderr
    )


def test_disable_switches_off_the_calls_too(tmp_path):
    code = "import stepscope as s; s.init('a'); s.start(); s.step()"
    assert python(code, cwd=tmp_path, STEPSCOPE_DISABLE=1).stderr == ""
    assert not os.listdir(tmp_path)


def test_a_mode_of_the_jobs_does_not_see_us_read_the_optimizers_count():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
    with Watching():
        taken = steps_taken(optimizer)
    assert (taken, seen) == (1, [])
