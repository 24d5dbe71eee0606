"""The control folder of a job with roles, from a timetable of who works when."""

import time

from stepscope.store import role_log
from stepscope.store.files import encode_document
from stepscope.store.role_log import RoleLogLine, WorkState
from stepscope.store.samples import Frame
from stepscope.store.status import Lineage, Status

RECEIVE = Frame("recv", "/lib/python3.11/multiprocessing/connection.py", 1, "multiprocessing.c")
ITERATIONS = 40


def own(function, line=1):
    return Frame(function, "/job/rl.py", line, "rl")


def status(pid, role, *, steps=0, **changes):
    """Of a process on another host, that was written just now."""
    now, run = time.time(), f"20260101-000000-{pid:06x}"
    kin = Lineage([f"node-{pid}", "node-1"], f"group-{pid}", False, pid == 1, bool(steps))
    known = {
        "version": 1,
        "updated": now,
        "host": "node",
        "pid": pid,
        "process_start": "1:1",
        "job": f"node-{pid}",
        "run": run,
        "rank": 0,
        "world_size": 1,
        "mode": "file",
        "daemons": {},
        "state": "idle",
        "step": steps,
        "step_time_s": 1.0 if steps else None,
        "outcomes": [],
        "warnings": [],
        "health": "training" if steps else "starting",
        "watched_from": now - 2 * ITERATIONS,
        "last_step_at": now if steps else None,
        "start_up_run": None if steps else run,
        "only_a_model": not steps,
        "role": role,
        "kin": kin,
    }
    unknown = ("global_step", "recent", "driver", "backend", "close", "config_error")
    return Status(**dict.fromkeys(unknown) | known | changes)


def store(control, *statuses):
    (control / "status").mkdir(parents=True, exist_ok=True)
    for each in statuses:
        (control / f"status/node-{each.pid}.json").write_bytes(encode_document(each))
    return control


def timetable(control, processes, **changes):
    """Each is a role and a function of (iteration, share of it), which names what it works in.

    The first one trains, with one step in a second.
    """
    (control / role_log.FOLDER).mkdir(parents=True)
    began = time.time() - ITERATIONS
    for pid, (role, works_in) in enumerate(processes, 2):
        store(control, status(pid, role, steps=ITERATIONS * (pid == 2), **changes))
        line, numbers = (
            RoleLogLine(1, began, {0: own("serve"), 1: RECEIVE}, {0: [0, 1]}, []),
            {None: 0},
        )
        for ms in range(0, 1000 * ITERATIONS, 130):
            function = works_in(ms // 1000, ms % 1000 / 1000) or None
            if function not in numbers:
                numbers[function] = number = len(numbers)
                line.frames[number + 1], line.stacks[number] = own(function), [0, number + 1]
            doing = WorkState.WORKING if function else WorkState.WAITING
            line.looks.append((ms, doing, numbers[function], ms % 1000 if pid == 2 else -1))
        (control / role_log.file_name("node", pid, "1:1")).write_bytes(encode_document(line))
    return control
