"""Scores the analysis on the yardstick's recordings: `score.py [PART ...] [--from DIR] [-v]`.

Each recording is asked in two ways: as a run with no capture, and as its capture. The healthy runs
of a program are also compared with one another, and with its planted ones, as `diff` does it.
"""

import argparse
import json
import re
import sys
import tarfile
import tempfile
from collections import Counter
from itertools import permutations
from pathlib import Path

from programs import HEALTHY, HERE

from stepscope.analysis import analyse
from stepscope.analysis.run_diff import compare_runs, side

OF_THE_MACHINE = ("cpu_contention", "cpu_throttling", "too_many_threads")
# For releases whose findings have no claim.
REGRESSIONS = ("slowdown", "straggler", "pipeline_stage", "slow_link", "device_throttled")
# A remedy with these words fits only a program that has one of these traits.
NEEDS = {
    "vLLM|KV cache": {"generates_text"},
    "[Ss]torage": {"reads_files"},
    "num_workers|persistent_workers|prefetch_factor": {
        "loader_without_workers",
        "loader_with_workers",
    },
    "^Evaluate less": {"evaluates"},
    "^Save less": {"saves"},
    "^Log less": {"logs"},
}
# A device may hide a planted cost, and a program may never reach it.
# With less than this part of it left, it is not to be found.
LEAST_LEFT = 0.6


def claim(finding):
    known = getattr(finding, "claim", None)
    return known or (
        "defect"
        if finding.share_of is None
        else "regression"
        if finding.kind in REGRESSIONS
        else "cost"
    )


def is_planted(finding):
    return any(place.file.endswith("planted.py") for place in finding.where[:1])


def misfits(findings, traits):
    return [
        finding
        for finding in findings
        for words, needs in NEEDS.items()
        if re.search(words, finding.remedy) and not needs & set(traits)
    ]


def holds(finding, saving_us):
    low, high = (getattr(finding, f"share_{end}", finding.share) for end in ("low", "high"))
    return low <= saving_us / (finding.saving_us or 1) * finding.share <= high


class Score:
    def __init__(self, verbose):
        self.hits, self.tries, self.verbose = Counter(), Counter(), verbose

    def count(self, what, is_right, about):
        self.tries[what] += 1
        self.hits[what] += bool(is_right)
        if self.verbose and not is_right:
            print(f"not {what}: {about}")

    def healthy(self, name, findings, truth):
        alarms = [each for each in findings if claim(each) != "cost"]
        self.count("healthy, with no regression or defect", not alarms, (name, told(alarms)))
        wrong = misfits(findings, truth["traits"])
        self.count("healthy, with no remedy that does not fit", not wrong, (name, told(wrong)))

    def planted(self, name, findings, truth, nominal, natural):
        """`natural` has the kinds and functions that the program's healthy runs have too."""
        found = next(filter(is_planted, findings), None)
        about = name, truth["fault"], f"{truth['saving_us']:.0f} us", told(findings)
        if truth["share"] < LEAST_LEFT * nominal:
            is_low = found is None or holds(found, truth["saving_us"])
            self.count("hidden or never reached, and not overstated", is_low, about)
            return
        if nominal < 0.2:
            self.count("10% is listed", found, about)
        else:
            self.count("20% or more is listed", found, about)
            self.count("20% or more leads", found and findings[0] is found, about)
            ahead = findings[: findings.index(found)] if found else ()
            is_next = found and all(
                key(each) in natural and claim(each) == "cost" for each in ahead
            )
            self.count("20% or more leads, after the program's own larger costs", is_next, about)
        if found:
            self.count(
                "the interval holds the true saving", holds(found, truth["saving_us"]), about
            )

    def diffs(self, runs):
        for before, after in permutations([each for each in runs if each.name in HEALTHY], 2):
            self.count("equal code passes diff", not fails(before, after), (before, after.name))
        for after in (each for each in runs if each.name not in HEALTHY):
            nominal, truth = nominal_of(after), truth_of(after)
            if nominal >= 0.2 and truth["share"] >= LEAST_LEFT * nominal:
                self.count(
                    "20% or more fails diff", fails(after.with_name(HEALTHY[1]), after), after
                )


def key(finding):
    return finding.kind, *(place.function for place in finding.where[:1])


def told(findings):
    return [f"{each.summary[:130]}, {each.share:.0%}, {each.saving_us} us" for each in findings]


def truth_of(run):
    return json.loads((run / "truth.json").read_text())


def nominal_of(run):
    return int(run.name.rpartition("-")[2]) / 100


def fails(before, after):
    sides = ([side(run / "control", None, None)] for run in (before, after))
    return compare_runs(*sides).verdict(5) == "slower"


def ways(run):
    yield "run", analyse(run / "control").findings
    yield "capture", analyse(next((run / "captures").rglob("*.manifest")).parent).findings


def score(folder, verbose=False):
    found = Score(verbose)
    for program in sorted(folder.iterdir()):
        runs, natural = sorted(p.parent for p in program.glob("*/truth.json")), set()
        for run in runs:
            for way, findings in ways(run):
                name = f"{program.name}/{run.name} {way}"
                if run.name in HEALTHY:
                    natural.update(map(key, findings))
                    found.healthy(name, findings, truth_of(run))
                else:
                    found.planted(name, findings, truth_of(run), nominal_of(run), natural)
        found.diffs(runs)
    return found


def unpack(part, folder):
    for path in (HERE / "recordings" / part).glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return Path(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["open"], metavar="PART")
    parser.add_argument("--from", dest="folder", type=Path, help="where record.py has put a part")
    parser.add_argument("-v", "--verbose", action="store_true", help="also print each miss")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in [] if arguments.folder else arguments.parts:
            unpack(part, folder)
        found = score(arguments.folder or Path(folder), arguments.verbose)
    for what, tries in sorted(found.tries.items()):
        print(f"{found.hits[what]:4} of {tries:4} ({found.hits[what] / tries:4.0%})  {what}")


if __name__ == "__main__":
    sys.exit(main())
