"""Records the yardstick's programs: `record.py PART OUT [DRIVER ...] [--only RUN ...]`.

Each run becomes an unpacked bundle in OUT, with its capture's traces and a `truth.json`. Runs that
OUT has already are passed over. `docs/accuracy.md` says what must be installed.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from programs import HEALTHY, HERE, SHARES, faults_of, programs

from stepscope.analysis.read import run_record
from stepscope.classify.health import read_statuses
from stepscope.control.bundle import files_of_a_run
from stepscope.store import bundle
from stepscope.store.control import ControlFolder
from stepscope.store.files import encode_document

sys.path.insert(0, str(HERE.parent))
from common import CLEAN, simulated_device

WATCHED_S, BLOCK_S = float(os.environ.get("YARDSTICK_WATCHED_S", 11)), 0.2


class Launch:
    def __init__(self, driver, about, folder, undo, **environ):
        self.folder, self.control = folder, ControlFolder(folder / "control")
        python = os.environ.get(about.get("python", ""), sys.executable)
        ranks = ["-m", "torch.distributed.run", "--nproc-per-node", str(about["ranks"])]
        ranks += ["--master-addr", "127.0.0.1", "--master-port", str(20_000 + os.getpid() % 9999)]
        environ |= simulated_device() if about["device"] == "sim" else {}
        environ |= {"PROF_CONFIG_PATH": str(self.control.path), "YARDSTICK_DEVICE": about["device"]}
        environ |= {
            "OMP_NUM_THREADS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "WANDB_MODE": "disabled",
        }
        self.process = subprocess.Popen(
            [python, *ranks * (about["ranks"] > 1), HERE / "launch.py", driver],
            cwd=folder,
            env=CLEAN | environ,
            stdout=undo.enter_context((folder / "output").open("w")),
            stderr=subprocess.STDOUT,
        )
        undo.callback(end, self.process)

    def until(self, condition, seconds=120):
        deadline = time.time() + seconds
        while not condition():
            if self.process.poll() is not None or time.time() > deadline:
                raise RuntimeError((self.folder / "output").read_text()[-3000:] or "time-out")
            time.sleep(0.05)

    def passes(self):
        with suppress(OSError, ValueError):
            return int((self.folder / "passes0").read_text())
        return 0

    def step(self):
        return max((status.step for status in read_statuses(self.control)[0]), default=0)


def end(process):
    with suppress(psutil.Error):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(ProcessLookupError):
                os.kill(each.pid, signal.SIGKILL)
    process.wait()


def record(driver, about, target, fault=None, seconds=0.0):
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        planted = {"YARDSTICK_FAULT": fault, "YARDSTICK_SECONDS": str(seconds)} if fault else {}
        job = Launch(driver, about, folder, undo, **planted)
        job.until(lambda: job.passes() > 2)
        if target.name.endswith("neighbour"):
            undo.callback(end, subprocess.Popen([sys.executable, HERE / "neighbour.py"], env=CLEAN))
        began, first = time.time(), job.passes()
        job.until(lambda: time.time() > began + WATCHED_S)
        pass_s = (time.time() - began) / max(job.passes() - first, 1)
        capture = ["capture", job.control.path, "--no-report", "--out", folder / "captures/window"]
        subprocess.run([sys.executable, "-m", "stepscope", *capture, "--timeout", "90"], check=True)
        truth = {"fault": fault, "pass_s": pass_s, "traits": about["traits"], "folder": str(folder)}
        keep(job, unfinished := target.with_name(f"{target.name}.part"))
        if fault:
            # Several passes may make one round, as a GAN's do.
            plan = {"first": job.passes() + 3 + int(0.2 / pass_s), "block": block_of(about, pass_s)}
            (folder / "measure.part").write_text(json.dumps(plan))
            (folder / "measure.part").rename(folder / "measure.json")
            job.until((folder / "saving").exists)
            saving_s = float((folder / "saving").read_text())
            truth["saving_us"] = 1e6 * saving_s * about.get("passes_in_a_step", 1)
            truth["share"] = saving_s / pass_s
        (unfinished / "truth.json").write_text(json.dumps(truth))
        unfinished.rename(target)


def block_of(about, pass_s):
    in_a_step = about.get("passes_in_a_step", 1)
    return in_a_step * max(round(BLOCK_S / pass_s / in_a_step), 2)


def keep(job, target):
    shutil.rmtree(target, ignore_errors=True)
    for name, content in files_of_a_run(run_record.in_control_folder(job.control.path)):
        (path := target / bundle.CONTROL / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    shutil.copytree(job.folder / "captures", target / bundle.CAPTURES)
    manifest = bundle.BundleManifest(bundle.VERSION, time.time(), bundle.CONTROL)
    (target / bundle.MANIFEST).write_bytes(encode_document(manifest))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("open", "sealed"))
    parser.add_argument("out", type=Path)
    parser.add_argument("drivers", nargs="*")
    parser.add_argument("--only", nargs="+", metavar="RUN", help="such as healthy-1 or planted-20")
    arguments = parser.parse_args()
    for driver, about in programs(arguments.part).items():
        if arguments.drivers and driver.stem not in arguments.drivers:
            continue
        planted = {f"planted-{100 * share:.0f}": share for share in SHARES}
        for run in arguments.only or [*HEALTHY, *planted]:
            if (target := arguments.out.absolute() / driver.stem / run).exists():
                continue
            fault, seconds, began = None, 0.0, time.time()
            try:
                if share := planted.get(run):
                    healthy = json.loads((target.with_name(HEALTHY[0]) / "truth.json").read_text())
                    fault = faults_of(driver, about)[share]
                    seconds = healthy["pass_s"] * share / (1 - share)
                record(driver, about, target, fault, seconds)
            except (OSError, RuntimeError, subprocess.SubprocessError) as error:
                print(f"{driver.stem} {run} failed: {error}", flush=True)
            else:
                truth = json.loads((target / "truth.json").read_text())
                took = f"{1000 * truth['pass_s']:.1f} ms a backward pass"
                print(f"{driver.stem} {run}: {took}, in {time.time() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
