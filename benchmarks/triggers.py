"""How well the `slowdown` trigger catches a lasting slowdown, and how often it cries wolf.

The real jobs run under the agent. Each trial replays a stretch of their step log through the
detector, with the later steps made longer by the factor, and so with this machine's own noise.
`triggers.py FILE` keeps those step times in that file, or takes them from it.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import HERE, child, print_machine, print_table, transformer_step

from stepscope.analysis.read.run_record import in_control_folder

sys.path.insert(0, str(HERE.parent / "tests/watch"))
from test_detectors import alarms_in, healthy

FACTOR, WITHIN, TRIALS, SECONDS = 1.3, 100, 500, 120


def hits(trials):
    """Takes pairs of a healthy series and the step from which it is slowed."""
    delays, count = [], 0
    for series, onset in trials:
        slowed = [wall * (FACTOR if n >= onset else 1) for n, wall in enumerate(series)]
        late = [alarm.step - onset for alarm in alarms_in(slowed, slowdown=FACTOR)]
        delays += [delay for delay in late if 0 <= delay < WITHIN][:1]
        count += 1
    return f"{len(delays) / count:.1%}", f"{statistics.median(delays) + 1:.0f}"


def synthetic(noise):
    generator = random.Random(0)
    onsets = [generator.randrange(100, 1500) for _ in range(TRIALS)]
    found = hits((healthy(generator, onset + WITHIN, noise), onset) for onset in onsets)
    false = alarms_in(healthy(generator, 1_000_000, noise), slowdown=FACTOR)
    return f"Synthetic, {noise:.0%} noise", *found, f"{len(false)} in 1,000,000", ""


def job(kind):
    """A paced job waits for a clock, as a host waits for its device. The other is bound by CPU."""
    step, until = transformer_step(1 if kind == "paced" else 4), time.monotonic() + SECONDS
    while (began := time.monotonic()) < until:
        step()
        time.sleep(max(began + 0.005 - time.monotonic(), 0) if kind == "paced" else 0)
    print("null")


def recorded(kind):
    with tempfile.TemporaryDirectory() as folder:
        child("triggers.py", "job", kind, PROF_CONFIG_PATH=folder)
        return in_control_folder(Path(folder)).tables[0]["wall_us"].tolist()


def real(kind, walls):
    generator = random.Random(0)
    starts = [generator.randrange(len(walls) - 1100) for _ in range(TRIALS)]
    found = hits((walls[start : start + 1000 + WITHIN], 1000) for start in starts)
    alarms = alarms_in(walls, slowdown=FACTOR)

    def slowdown_at(step):
        before, after = walls[max(step - 500, 0) : step], walls[step : step + WITHIN]
        return statistics.median(after) / statistics.median(before)

    true = sum(slowdown_at(alarm.step) > FACTOR**0.7 for alarm in alarms)
    name = f"Real, {kind}, {statistics.median(walls) / 1000:.0f} ms a step"
    return name, *found, f"{len(alarms)} in {len(walls):,}", true


def main(kept=None):
    print_machine()
    if kept and Path(kept).exists():
        series = json.loads(Path(kept).read_text())
    else:
        series = {kind: recorded(kind) for kind in ("paced", "computing")}
    if kept:
        Path(kept).write_text(json.dumps(series))
    rows = [*map(synthetic, (0.02, 0.1, 0.2)), *map(real, series, series.values())]
    header = ("Series", "Caught", "After steps", "Alarms with nothing planted", "Of them, lasting")
    print_table(header, rows)


if __name__ == "__main__":
    job(sys.argv[2]) if sys.argv[1:2] == ["job"] else main(*sys.argv[1:])
