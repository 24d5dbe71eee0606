import argparse
from importlib.util import find_spec

import msgspec

from stepscope.cli.common import add_json, print_json
from stepscope.errors import StepscopeError
from stepscope.selftest.checks import Check, selftest
from stepscope.util.stderr import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if find_spec("torch") is None:
        raise StepscopeError("the self-test trains a model, so run it in the job's own Python")
    say("running small training jobs; this takes a minute or two")
    outcome = selftest(_say_row if arguments.json else _print_row)
    failed = [check.name for check in outcome.checks if check.result == "failed"]
    if arguments.json:
        print_json(msgspec.to_builtins(outcome) | {"passed": not failed})
        return int(bool(failed))
    print()
    for check in outcome.checks:
        if check.turn_on:
            print(f"The opt-in {check.name} passed. To turn it on, set {check.turn_on}.")
    print(
        f"Failed: {', '.join(failed)}. --json gives what a bug report needs."
        if failed
        else "Passed."
    )
    return int(bool(failed))


def _say_row(check: Check) -> None:
    # Otherwise the rows are lost if the self-test is ended before its JSON is whole.
    say(f"{check.name}: {check.result}: {check.detail}")


def _print_row(check: Check) -> None:
    print(printable(f"{check.name:<27}{check.result:<9}{check.detail}"), flush=True)
