"""stepscope beside torch_npu's own dynamic profiler, on the real wheel over the stand-in for CANN.

`configs` gives both the same files, and compares the steps recorded and the files written. `window`
measures what five steps with `analyse` cost training, and `idle` what a step costs with no window.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median, quantiles

from common import CLEAN, fake_cann, print_machine, print_table

OURS, THEIRS = {}, {"STEPSCOPE_DISABLE": 1}
LEVEL_1 = {"profiler_level": "Level1", "aic_metrics": "PipeUtilization"}
COMMON = {"activities": ["CPU", "NPU"], "analyse": True, "prof_dir": "out"}
# "N" stands for a step that lies some seconds ahead.
CONFIGS = {
    "a step, 2 active": {"start_step": "N", "active": 2},
    "warm-up": {"start_step": "N", "warmup": 2, "active": 3},
    "as soon as possible": {"start_step": -1, "active": 2},
    "every switch": {
        "start_step": "N",
        **dict.fromkeys(("record_shapes", "profile_memory", "with_stack", "with_modules"), True),
        "experimental_config": LEVEL_1,
        "metadata": {"run": 7},
    },
    "CPU only": {"start_step": "N", "activities": ["CPU"]},
    "NPU only": {"start_step": "N", "activities": ["NPU"]},
    "no activities": '{"start_step": "N", "analyse": true, "prof_dir": "out"}',
    "not parsed": {"start_step": "N", "analyse": False},
    "another rank": {"start_step": "N", "is_rank": True, "rank_list": [3]},
    "start_step 0": {"start_step": 0},
    "a step that has passed": {"start_step": 2},
    "quoted numbers": {"start_step": "N", "active": "3"},
    "a misspelt key": {"start_step": "N", "activ": 3},
    "active 0": {"start_step": "N", "active": 0},
    "an unknown level": {"start_step": "N", "experimental_config": {"profiler_level": "Level9"}},
    "a trailing comma": '{"start_step": -1, "analyse": true, "prof_dir": "out",}',
}
# torch_npu looks for a new file every 2 s, by whole seconds.
NOTICED_WITHIN_S = 3.5
WINDOWS = 3


def training(layers):
    import torch
    import torch_npu  # noqa: F401 - it adds the device

    torch.set_num_threads(1)
    parts = [m for _ in range(layers) for m in (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))]
    model, batch = torch.nn.Sequential(*parts).npu(), torch.ones(8, 32).npu()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        began = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(batch).sum()).backward()
        optimizer.step()
        loss.item()
        return time.perf_counter() - began

    return step


def steps_for(step, seconds, pause_s=0):
    until, taken = time.monotonic() + seconds, []
    while time.monotonic() < until:
        taken.append(step())
        time.sleep(pause_s)
    return taken


def drop(text):
    (path := Path("control/next")).write_text(text)
    path.replace("control/profiler_config.json")


def measure_config(name):
    step, config = training(1), CONFIGS[name]
    first = len(steps_for(step, 1.5, 0.05)) + int(NOTICED_WITHIN_S / 0.05)
    if isinstance(config, dict):
        config = json.dumps(COMMON | config)
    drop(config.replace('"N"', str(first)))
    steps_for(step, 2 * NOTICED_WITHIN_S + 4, 0.05)
    while any(Path("out").rglob("*_ascend_pt")) and '"analyse": true' in config:
        if any(Path("out").rglob("analyse.done")):
            break
        steps_for(step, 0.5, 0.05)
    if (result := next(Path("out").rglob("*_ascend_pt"), None)) is None:
        return ["no window", []]
    raw = b"".join(path.read_bytes() for path in result.glob("FRAMEWORK/torch.op_range"))
    steps = sorted(set(map(int, re.findall(rb"ProfilerStep#(\d+)", raw))))
    named = [f"N{n - first:+}" for n in steps] if '"N"' in config else []
    files = (str(p.relative_to(result)) for p in result.rglob("*") if p.is_file())
    return [
        " ".join(named) or f"{len(steps)} steps",
        sorted({re.sub(r"PROF_\w+|(?<=logs/).*", "*", name) for name in files}),
    ]


def measure_window(config, host_gb):
    """Gives, for each window, what steps took beyond their usual time: in it, and until parsed."""
    from fake_cann import control

    step, lost, _held = training(24), [], b"x" * (int(host_gb) << 30)
    last_file = "analyse.done" if "STEPSCOPE_DISABLE" in os.environ else "*.digest"
    steps_for(step, 1.5)
    for done in range(WINDOWS):
        before = steps_for(step, 0.8)
        drop(config)
        while control.count("aclprofInit") == done:
            before.append(step())
        # torch_npu closes its window in a step of its own, so both get two more.
        inside, after = [before.pop()], []
        while control.count("aclprofFinalize") == done:
            inside.append(step())
        inside += [step(), step()]
        while len([*Path("out").rglob(last_file)]) == done:
            after += steps_for(step, 0.3)
        usual = median(before[-20:] + steps_for(step, 0.6))
        lost.append([usual, *(sum(s) - usual * len(s) for s in (inside, inside + after))])
    return lost


def measure_idle():
    import torch
    import torch_npu  # noqa: F401 - it arms its own profiler

    class Empty(torch.optim.Optimizer):
        def step(self):
            pass

    optimizer = Empty([torch.zeros(1).npu()], {"lr": 1})
    optimizer.step()
    time.sleep(1)
    taken_us = min(timeit.repeat(optimizer.step, number=2000, repeat=40)) / 2e-3
    if counting := sys.modules.get("stepscope.job.step_counter"):
        assert counting.counter.count > 80_000
    return taken_us


def run(environ, *arguments, config=None):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (control := Path(folder, "control")).mkdir(mode=0o700)
        if config is not None:
            (control / "profiler_config.json").write_text(json.dumps(config))
        # Without a rank, torch_npu's profiler reads no config.
        environ = fake_cann() | {"PROF_CONFIG_PATH": control, "RANK": 0} | environ
        # The answer comes in a file, since torch_npu's processes print at any moment.
        command = [sys.executable, Path(__file__).absolute(), "--child", *arguments]
        environ = CLEAN | {name: str(value) for name, value in environ.items()}
        done = subprocess.run(command, env=environ, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(Path(folder, "found.json").read_text())


def compare_configs():
    for name in CONFIGS:
        (ours, our_files), (theirs, files) = (run(e, "config", name) for e in (OURS, THEIRS))
        differ = ", ".join(sorted({*our_files} ^ {*files})) if our_files and files else "-"
        yield name, ours, theirs, differ or "none"


def compare_windows(rounds, host_gb):
    window = COMMON | {"start_step": -1, "active": 5}
    subjects = {
        "torch_npu, `async_mode`": (THEIRS, window | {"async_mode": True}),
        "torch_npu, by default": (THEIRS, window),
        "stepscope": (OURS, window),
    }
    runs = {name: [] for name in subjects}
    for name, (environ, config) in [*subjects.items()] * rounds:
        runs[name] += run(environ, "window", json.dumps(config), str(host_gb))
    _, *best = map(median, zip(*next(iter(runs.values())), strict=True))
    for name, results in runs.items():
        usual, *lost = zip(*results, strict=True)
        cells = (
            "{1:.2f} s ({0:.2f} to {2:.2f}) | {3:.2f}".format(*quantiles(each), median(each) / of)
            for each, of in zip(lost, best, strict=True)
        )
        yield name, f"{1e3 * median(usual):.0f} ms", *cells


def compare_idling():
    bare = run({"PROF_CONFIG_PATH": ""}, "idle")
    theirs = run(THEIRS, "idle") - bare
    yield "torch_npu", f"{theirs:.1f} µs", 1
    for watch in (False, True):
        ours = run(OURS, "idle", config={"watch": watch}) - bare
        yield (
            f"stepscope, watch {'on' if watch else 'off'}",
            f"{ours:.1f} µs",
            f"{ours / theirs:.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["configs", "window", "idle"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--host-gb", type=int, default=0, help="memory that the job holds")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        found = globals()[f"measure_{options.parts[0]}"](*options.parts[1:])
        return Path("found.json").write_text(json.dumps(found))
    print_machine()
    if "configs" in options.parts:
        print_table(["Config", "stepscope", "torch_npu", "Files that differ"], compare_configs())
    if "window" in options.parts:
        header = ["", "A step", "Lost in the window", "Ratio", "Lost until it is parsed", "Ratio"]
        print_table(header, compare_windows(options.rounds, options.host_gb))
    if "idle" in options.parts:
        print_table(["", "Added to a step", "Ratio"], compare_idling())
    return None


if __name__ == "__main__":
    main()
