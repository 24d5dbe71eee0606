import argparse
import json
from collections import Counter
from pathlib import Path

from stepscope.boot.stderr import say
from stepscope.cli.capture import capture, show
from stepscope.cli.common import add_json
from stepscope.client.launch import demo_job
from stepscope.store.control import ControlFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir", default="stepscope-demo", help="where to work (default: %(default)s)"
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    control = ControlFolder(arguments.dir)
    control.create()
    say("starting a training script that knows nothing of stepscope")
    with demo_job(control):
        say(f"it is training; now as in: stepscope capture {arguments.dir} --steps 3 --shapes")
        answer = capture(control, {"start_step": -1, "active": 3, "record_shapes": True}, 300)
    code = show(answer, as_json=arguments.json)
    if answer.traces and not arguments.json:
        totals: Counter[str] = Counter()
        for event in json.loads(Path(answer.traces[0]).read_bytes())["traceEvents"]:
            if event.get("cat") == "cpu_op":
                totals[event["name"]] += event["dur"]
        print("\nTop operators, by total time:")
        for name, total_us in totals.most_common(10):
            print(f"{total_us / 1000:10.1f} ms  {name}")
    return code
