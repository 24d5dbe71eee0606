"""Packs what `record.py` has recorded into `recordings/`: `pack.py PART FOLDER`.

Each trace is replaced by its digest. So after a change to what a digest holds, record again.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from programs import HERE

from stepscope.analysis.digests import store_digest

sys.path.insert(0, str(HERE.parent))
from anonymous_archive import anonymise, pack


def pack_program(program, target):
    with tempfile.TemporaryDirectory() as root:
        for truth in sorted(program.glob("*/truth.json")):
            run = Path(root, program.name, truth.parent.name)
            shutil.copytree(truth.parent, run, ignore=shutil.ignore_patterns("log"))
            about = json.loads(truth.read_text())
            folders = {about.pop("folder"): "/job", os.environ["YARDSTICK_SOURCES"]: "/job"}
            anonymise(run.rglob("*"), folders)
            (run / truth.name).write_text(json.dumps(about))
            for trace in run.rglob("*.pt.trace.json"):
                store_digest(trace)
                trace.unlink()
        pack(sorted(Path(root).rglob("*")), root, target)


if __name__ == "__main__":
    part, folder = sys.argv[1:]
    (HERE / "recordings" / part).mkdir(parents=True, exist_ok=True)
    for each in sorted(Path(folder).iterdir()):
        pack_program(each, HERE / "recordings" / part / f"{each.name}.tar.xz")
