"""Ways to get a trace's events into columns and add them up by name: `readers.py [MB]`.

Needs `pip install orjson polars pyarrow pandas`. Times include imports, as a command's would.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from common import child, print_machine, print_table


def whole_file(loads, path):
    events = loads(path.read_bytes())["traceEvents"]
    return [event["name"] for event in events], [event["dur"] for event in events]


def typed_batches(path):
    import msgspec

    class Event(msgspec.Struct, gc=False):
        name: str
        dur: float

    decoder, numbers, names, lengths = msgspec.json.Decoder(Event), {}, [], []
    with open(path, "rb") as file:
        while lines := file.readlines(256 << 10):
            text = b"".join(line.rstrip(b",\n") for line in lines if b'"dur"' in line)
            events = decoder.decode_lines(text)
            names += [numbers.setdefault(event.name, len(numbers)) for event in events]
            lengths += [event.dur for event in events]
    return names, lengths


def with_numpy(names, lengths):
    import numpy

    return numpy.bincount(names, lengths).sum()


def with_frames(library, names, lengths):
    module, columns = __import__(library), {"name": names, "dur": lengths}
    if library == "pyarrow":
        return sum(
            module.table(columns).group_by("name").aggregate([("dur", "sum")])[1].to_pylist()
        )
    frame = module.DataFrame(columns)
    return (frame.groupby if library == "pandas" else frame.group_by)("name").sum()["dur"].sum()


def measure(parser, columns, path):
    began, path = time.perf_counter(), Path(path)
    if parser == "msgspec":
        names, lengths = typed_batches(path)
    else:
        names, lengths = whole_file(__import__(parser).loads, path)
        numbers = {}
        names = [numbers.setdefault(name, len(numbers)) for name in names]
    total = (
        with_numpy(names, lengths) if columns == "numpy" else with_frames(columns, names, lengths)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - began, peak, round(float(total))


def main(megabytes=200):
    pairs = [("msgspec", c) for c in ("numpy", "polars", "pyarrow", "pandas")]
    pairs += [("orjson", "numpy"), ("json", "numpy")]
    with tempfile.TemporaryDirectory() as folder:
        seed, trace = Path(folder, "seed.json"), Path(folder, "trace.json")
        child("report.py", "record", seed)
        child("report.py", "write", seed, trace, megabytes)
        runs = [min(child("readers.py", *pair, trace) for _ in range(3)) for pair in pairs]
    assert max(run[2] for run in runs) - min(run[2] for run in runs) <= 1
    rows = [(*p, f"{s:.2f}", f"{mb:.0f}") for p, (s, mb, _) in zip(pairs, runs, strict=True)]
    print_machine()
    print_table(("Parser", "Columns", "s", "MB"), rows)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[2:] else main(*sys.argv[1:])
