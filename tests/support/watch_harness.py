"""Reads a job's step log."""

from stepscope.analysis.read.run_record import runs_in
from stepscope.store import step_log
from stepscope.store.control import ControlFolder

HOLD_THE_GIL = """
def hold_the_gil(seconds):
    __import__("ctypes").PyDLL(None).sleep(seconds)
"""


def lines(job, kind):
    control = ControlFolder(job.control)
    run = (runs_in(control) or [None])[-1]
    return [
        line for line in step_log.StepLogReader(control, run).new_lines() if line["kind"] == kind
    ]


def column(job, name):
    return [value for line in lines(job, "steps") for value in line[name]]
