"""Plants each cause that Ascend's advisor knows in a copy of a real result.

The real step takes 132 ms. Each fault adds time to it, which is its true saving.
"""

import csv
import json
import shutil
from decimal import Decimal
from functools import cached_property

FAULTS = {}
# The line of the user's that calls the model.
MODEL_LINE = 354


class Result:
    def __init__(self, source, folder):
        self.folder = shutil.copytree(source, folder, copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        self.output = folder / "ASCEND_PROFILER_OUTPUT"
        self.events = json.loads((self.output / "trace_view.json").read_text())
        self.calls = json.loads((self.output / "communication.json").read_text())
        with open(self.output / "kernel_details.csv", newline="") as file:
            self.kernels = list(csv.DictReader(file))

    def save(self):
        (self.output / "trace_view.json").write_text(json.dumps(self.events))
        (self.output / "communication.json").write_text(json.dumps(self.calls))
        with open(self.output / "kernel_details.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, list(self.kernels[0]))
            writer.writeheader()
            writer.writerows(self.kernels)

    def named(self, start, **fields):
        found = [e for e in self.events if e["name"].startswith(start) and e["ph"] == "X"]
        return sorted((e for e in found if fields.items() <= e.items()), key=began)

    @property
    def collectives(self):
        (step,) = self.calls.values()
        return [call for name, call in step["collective"].items() if name.startswith("hcom")]

    def insert_time(self, at, us):
        """Moves all that begins after that moment, and lengthens what runs in it."""
        for event in self.events:
            if "ts" in event and began(event) > at:
                event["ts"] = str(began(event) + us)
            elif "dur" in event and began(event) + Decimal(event["dur"]) > at:
                event["dur"] += us
        for row in self.kernels:
            start, length = Decimal(row["Start Time(us)"].strip()), float(row["Duration(us)"])
            if start > at:
                row["Start Time(us)"] = f"{start + us}\t"
            elif start + Decimal(length) > at:
                row["Duration(us)"] = length + us
        for times in (call["Communication Time Info"] for call in self.collectives):
            if times["Start Timestamp(us)"] > at:
                times["Start Timestamp(us)"] += us
            elif times["Start Timestamp(us)"] + 1000 * times["Elapse Time(ms)"] > at:
                times["Elapse Time(ms)"] += us / 1000

    def add(self, like, name, at, us, **more):
        self.events.append(like | {"name": name, "ts": str(at), "dur": us} | more)

    def in_the_model(self, us):
        """Gives a moment in forward from which the device idles for that long, and an operator."""
        call = self.named("aten::conv2d", cat="cpu_op")[0]
        self.insert_time(at := began(call) - 1, us)
        return at, call

    @cached_property
    def a_kernel_and_a_launch(self):
        return self.named("aclnnInplaceRelu_")[0], self.named("Node@launch")[0]

    def launch(self, call, name, at, us):
        """Adds an operator of 60 us with one kernel."""
        kernel, launch = self.a_kernel_and_a_launch
        self.add(call, name, at, 60)
        self.add(launch, "Node@launch", at + 30, 5)
        self.add(kernel, f"aclnn{name[6:].title()}", at + 40, us)
        for category, source, moment in (("async_npu", call, 10), ("HostToDevice", launch, 30)):
            flow = {"cat": category, "name": category, "id": f"{category}{at}"}
            for phase, on, offset in (("s", source, moment), ("f", kernel, 40)):
                place = {"pid": on["pid"], "tid": on["tid"], "ts": str(at + offset)}
                self.events.append(flow | place | {"ph": phase})

    def slow_packets(self, index, transport, megabytes, number, ms):
        """Replaces the packets of a collective with some that take this long."""
        call = self.collectives[index]
        times, links = (call[f"Communication {part} Info"] for part in ("Time", "Bandwidth"))
        self.insert_time(Decimal(times["Start Timestamp(us)"] + 500), 1000 * ms)
        times["Transit Time(ms)"] = ms
        moved = {"Transit Size(MB)": megabytes * number, "Transit Time(ms)": ms}
        moved["Bandwidth(GB/s)"] = megabytes * number / ms
        links["HCCS"] = links["SDMA"] = links["PCIE"]
        links[transport] = links["PCIE"] | moved | {"Size Distribution": {megabytes: [number, ms]}}
        links["SDMA"] = links["PCIE"] | (moved if transport == "HCCS" else {})


def began(event):
    return Decimal(event["ts"])


def fault(kind, saving_us):
    def register(plant):
        FAULTS[plant.__name__] = plant, kind, saving_us
        return plant

    return register


def slow_last_kernel(result, us):
    """It is one of the update's, for which the step waits."""
    row = max(
        result.kernels, key=lambda row: float(row["Duration(us)"]) * ("Foreach" in row["Name"])
    )
    result.insert_time(Decimal(row["Start Time(us)"].strip()) + 1, us)
    return row


@fault("device_throttled", 100_000)
def lowered_clock(result):
    slow_last_kernel(result, 200_000)
    for event in result.events:
        if event["name"] == "AI Core Freq":
            event["args"]["MHz"] = 900
    (card := result.folder / "PROF_000001_20250109154803000_A/device_0").mkdir(parents=True)
    listed = [{"id": 0, "ai_core_num": 24, "aiv_num": 48, "aic_frequency": "1800"}]
    (card / "info.json.0").write_text(json.dumps({"DeviceInfo": listed}))


@fault("slow_kernel", 200_000)
def scalar_kernel(result):
    row = slow_last_kernel(result, 200_000)
    row |= {key: 0.02 for key in row if key.startswith("aiv_") and key.endswith("_ratio")}
    row["aiv_scalar_ratio"] = 0.95


@fault("operator_compilation", 200_000)
def compiled_operators(result):
    for call in result.named("AscendCL@aclopCompileAndExecute")[:5]:
        result.insert_time(began(call) + int(call["dur"] / 2), 40_000)
    for offset in range(5):
        result.add(call, call["name"], began(call) + 2 + offset, 1)


@fault("driver_calls", 200_000)
def allocator_churn(result):
    at, _ = result.in_the_model(200_000)
    like = result.named("AscendCL@aclrtSynchronizeStream")[0]
    for number, name in enumerate(["aclrtFree", "aclMallocMemInner"] * 10):
        result.add(like, f"AscendCL@{name}", at + 10_000 * number, 9_990)


@fault("debug_mode", 100_000)
def launch_blocking(result):
    at, call = result.in_the_model(200_000)
    like = result.named("AscendCL@aclrtSynchronizeStream")[0]
    for number in range(500):
        result.launch(call, "aten::tanh", start := at + 400 * number, 200)
        result.add(like, like["name"], start + 36, 205)


@fault("sync_batch_norm", 200_000)
def sync_batch_norm(result):
    at, call = result.in_the_model(200_000)
    for number in range(50):
        result.add(call, "SyncBatchNorm", at + 4000 * number, 3990)


@fault("fusable_operators", 160_000)
def rms_norm(result):
    at, call = result.in_the_model(200_000)
    for number, name in enumerate(["pow", "mean", "add", "rsqrt", "mul"] * 400):
        result.launch(call, f"aten::{name}", at + 100 * number, 20)


@fault("retransmission", 4_300_000)
def retransmission(result):
    result.slow_packets(2, "RDMA", 20.97152, 4, 4300)


@fault("small_packets", 200_000)
def small_packets(result):
    for index in (1, 2):
        result.slow_packets(index, "HCCS", 0.004096, 2000, 100)


@fault("misaligned_packets", 200_000)
def misaligned_packets(result):
    result.slow_packets(2, "HCCS", 20.971524, 4, 200)


@fault("bandwidth_contention", 120_000)
def bandwidth_contention(result):
    result.slow_packets(2, "HCCS", 20.97152, 4, 200)
    start = Decimal(
        f"{result.collectives[2]['Communication Time Info']['Start Timestamp(us)']:.3f}"
    )
    row = next(row for row in result.kernels if row["Type"].startswith("MatMul"))
    result.add(result.named(row["Name"])[0], row["Name"], start - 1, 80_000, tid=9)
    result.kernels.append(row | {"Start Time(us)": f"{start - 1}\t", "Duration(us)": 80_000})
    result.kernels.sort(key=lambda row: float(row["Start Time(us)"]))


def planted(name, source, folder):
    result = Result(source, folder)
    FAULTS[name][0](result)
    result.save()
    return folder
