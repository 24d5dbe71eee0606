"""Small Kineto traces written by hand, for what needs a GPU or an exact answer."""

import json


def event(category, name, start, length, thread=1, **arguments):
    place = {"pid": 0 if category == "kernel" else 1, "tid": thread}
    return {"ph": "X", "cat": category, "name": name, **place, "ts": start, "dur": length} | {
        "args": arguments
    }


def step(number, start, length):
    return event("user_annotation", f"ProfilerStep#{number}", start, length)


def launch(name, at, start, length, stream=7):
    return [
        event("cuda_runtime", "cudaLaunchKernel", at, 4, correlation=int(at)),
        event("kernel", name, start, length, stream, correlation=int(at)),
    ]


def write(path, events, rank=0, **header):
    document = {"distributedInfo": {"rank": rank}, **header, "traceEvents": events}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def steady(path, lengths, name="aten::mm", rank=0):
    """One operator fills most of each step."""
    events, now = [], 1000
    for number, length in enumerate(lengths):
        events += [step(number, now, length), event("cpu_op", name, now + 1, length - 100)]
        now += length
    return write(path, events, rank)
