"""Stands in for `msprof --export=on`, as text. Its events have the fields of real results."""

import csv
import json
import sys
import time
from pathlib import Path

HARDWARE, CANN, MSTX, HCCL = 3170820512, 3170820320, 3170820096, 3170820576
PROCESSES = {HARDWARE: "Ascend Hardware", CANN: "CANN", HCCL: "HCCL"}
COLUMNS = ["Device_id", "Op Name", "OP Type", "Task Type", "Task Start Time(us)"]
COLUMNS += ["Task Duration(us)", "Task Wait Time(us)", "Block Num", "Block Dim"]


def export(raw):
    began = json.loads((raw / "host/start_info").read_text())
    to_epoch = 1000 * int(began["collectionTimeBegin"]) - int(began["clockMonotonicRaw"])

    def microseconds(ns):
        return "{}.{:03}".format(*divmod(ns + to_epoch, 1000))

    events = [
        {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}
        for pid, name in PROCESSES.items()
    ]
    kernels = [COLUMNS]
    for number, row in enumerate((raw / "device_0/data/tasks").read_text().splitlines()):
        *numbers, kind, name = row.split("\t")
        start, end, thread, launched, stream = map(int, numbers)
        span = {"ph": "X", "name": name, "ts": microseconds(start), "dur": (end - start) / 1000}
        if kind == "call":
            events.append(span | {"name": f"AscendCL@{name}", "pid": CANN, "tid": thread})
            continue
        if kind == "mstx":
            events.append(span | {"pid": MSTX, "tid": thread, "args": {"event_type": "start/end"}})
            continue
        place = {"pid": HCCL, "tid": 0} if kind == "HCCL" else {"pid": HARDWARE, "tid": stream}
        flow = {"name": f"HostToDevice{number}", "cat": "HostToDevice", "id": str(number)}
        events += [
            span | place | {"args": {"Task Type": kind, "connection_id": number}},
            flow | {"ph": "s", "pid": CANN, "tid": thread, "ts": microseconds(launched)},
            flow | place | {"ph": "f", "bp": "e", "ts": span["ts"]},
        ]
        if kind != "SDMA_SQE":
            kernels.append([0, name, name, kind, span["ts"], span["dur"], 0, 24, 24])
    (output := raw / "mindstudio_profiler_output").mkdir(exist_ok=True)
    (output / "msprof_1.json").write_text(json.dumps(events))
    with open(output / "op_summary_1.csv", "w", newline="") as file:
        csv.writer(file).writerows(kernels)


if "--export=on" in sys.argv:
    export(Path(sys.argv[-1].removeprefix("--output=")))
    # The real one goes on for long after its first table. torch_npu's parser, which polls for that
    # table, gives up if the export has ended first.
    time.sleep(1)
