import argparse

from stepscope.cli.capture import capture, exit_code, show, show_summary
from stepscope.cli.common import add_json
from stepscope.control.launch import demo_job
from stepscope.report.page import page
from stepscope.store.control import ControlFolder
from stepscope.store.files import write_atomically
from stepscope.util.stderr import say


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
    show(answer, as_json=arguments.json)
    if not arguments.json and (report := show_summary(answer, arguments)):
        write_atomically(control.path / "report.html", page(report))
        say(f"the same, with charts: {control.path / 'report.html'}")
    return exit_code(answer)
