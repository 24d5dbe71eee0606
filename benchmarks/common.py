"""What the benchmarks share."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PROF_CONFIG", "MSMONITOR_", "KINETO_", "STEPSCOPE_"))
}


def child(script, *arguments, **environ):
    """Run a script of this folder in a fresh process; returns the JSON on its last line."""
    done = subprocess.run(
        [sys.executable, HERE / script, *map(str, arguments)],
        env=CLEAN | {name: str(value) for name, value in environ.items()},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{script} {arguments} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def simulated_device():
    """Gives the variable with which torch has the device "sim". The first call compiles it."""
    build = [sys.executable, HERE.parent / "tests/doubles/simulated_device/build.py"]
    paths = subprocess.check_output(build, text=True), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def fake_cann():
    """Gives the variables with which a job has the real torch_npu. Run `scripts/test` first."""
    sys.path.insert(0, str(HERE.parent / "tests/doubles"))
    from fake_cann import build

    release = ".".join(version("torch").split(".")[:2])
    return build.variables(next(Path(sys.prefix, "vendor").glob(f"torch_npu-{release}.*")))


def cost(*arguments, python=sys.executable, cwd=None):
    """Of a fresh Python: its seconds, its peak memory in MB, and its output."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([python, *map(str, arguments)], stdout=output, cwd=cwd)
        used = os.wait4(process.pid, 0)[2]
        output.seek(0)
        return time.perf_counter() - began, used.ru_maxrss / 1024, output.read().decode()


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_machine():
    cores, python = os.cpu_count(), platform.python_version()
    print(f"{cores} cores, {platform.machine()}, Python {python}, torch {version('torch')}")


def transformer_step(layers=24):
    """A model of many small operators, which is the worst case for a profiler."""
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, layers)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    batch = torch.randn(2, 8, 32)

    def step():
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        return time.perf_counter() - began

    return step


def ask(folder, **config):
    temporary = Path(folder, "next.json")
    temporary.write_text(json.dumps({"start_step": -1, "sample_s": 0} | config))
    temporary.replace(Path(folder, "profiler_config.json"))


def agent():
    from stepscope.job.agent import lifecycle

    return lifecycle.agent
