"""The rules for a job with roles, on timetables whose answer is known."""

import time

import pytest
from stored_roles import status, store, timetable

from stepscope.analysis import analyse
from stepscope.classify.health import current, read_statuses
from stepscope.store.control import ControlFolder
from stepscope.store.status import Lineage
from stepscope.store.trouble import Crash

TRAINER = ("trainer", lambda _, at: at >= 0.7 and "learn")


def rollout(until):
    return "rollout", lambda iteration, at: at < until(iteration) and "generate"


def test_one_slow_worker_is_named_with_the_function_that_only_it_spends_time_in(tmp_path):
    slow = "rollout", lambda _, at: "call_tool" if at < 0.3 else at < 0.7 and "generate"
    quick = rollout(lambda _: 0.4)
    first = analyse(timetable(tmp_path, [TRAINER, quick, slow, quick])).findings[0]
    assert (first.kind, first.where[0].function) == ("straggler", "call_tool")
    assert "process 4 " in first.summary and first.saving_us == pytest.approx(3e5, rel=0.1)


def test_a_tail_that_moves_blames_no_worker(tmp_path):
    workers = [rollout(lambda i, n=n: 0.7 if i % 3 == n else 0.1) for n in range(3)]
    first = analyse(timetable(tmp_path, [TRAINER, *workers])).findings[0]
    assert first.kind == "moving_imbalance" and "process " not in first.summary
    assert first.saving_us == pytest.approx(4e5, rel=0.1)


def test_workers_that_take_turns_are_told_to_start_together(tmp_path):
    workers = [
        ("rollout", lambda _, at, n=n: 0.35 * n <= at < 0.35 * (n + 1) and "generate")
        for n in range(2)
    ]
    first = analyse(timetable(tmp_path, [TRAINER, *workers])).findings[0]
    assert first.kind == "moving_imbalance" and "hardly ever at work together" in first.remedy


def test_a_role_that_is_always_busy_does_not_get_the_wait_of_one_that_fits_it(tmp_path):
    logger, scorer = ("logger", lambda *_: "upload"), ("reward", lambda _, at: at < 0.7 and "grade")
    report = analyse(timetable(tmp_path, [TRAINER, logger, scorer], device="CUDA"))
    (only,) = report.findings
    assert "reward" in only.summary and "less often" not in only.remedy
    trainer, *_ = report.to_dict()["roles"]
    assert trainer["working_s"] / trainer["waiting_s"] == pytest.approx(3 / 7, rel=0.1)
    assert trainer["device_idle_s"] == trainer["waiting_s"] and "trainer 70%" in only.evidence
    assert report.role_lanes.working["trainer"][0] == 0 == report.role_lanes.working["reward"][-1]


def test_a_trainer_that_hardly_waits_has_no_finding(tmp_path):
    busy = "trainer", lambda _, at: at > 0.05 and "learn"
    assert analyse(timetable(tmp_path, [busy, rollout(lambda _: 0.9)])).findings == []


def test_a_damaged_role_log_is_read_as_far_as_it_goes(tmp_path):
    control = timetable(tmp_path, [TRAINER, rollout(lambda _: 0.7)])
    for path in control.glob("roles/*"):
        path.write_bytes(b'[1]\n{"version": 1, "looks": 3}\n' + path.read_bytes() + b'\n{"ver')
    assert analyse(control).findings[0].where[0].function == "generate"


def healths(control, *statuses):
    return [each.health for each in read_statuses(ControlFolder(store(control, *statuses)))[0]]


def dead(pid, role, seconds_ago, **changes):
    return status(pid, role, state="dead", ended_at=time.time() - seconds_ago, **changes)


def test_workers_that_their_driver_ends_have_not_failed(tmp_path):
    driver, trainer = status(1, "driver", state="exited"), status(2, "t", steps=9, state="exited")
    assert healths(tmp_path, driver, trainer, dead(3, "rollout", 0))[2] == "ended"
    assert analyse(tmp_path).findings == []


def test_the_worker_that_died_first_is_blamed_for_the_crash_that_follows(tmp_path):
    lost = Crash(time.time() - 3.2, "ActorDiedError", "The actor died", [])
    driver = status(1, "driver", state="exited", crash=lost)
    others = dead(2, "trainer", 2, steps=9), dead(3, "rollout", 3), dead(4, "rollout", 2)
    (only,) = analyse(store(tmp_path, driver, *others)).findings
    assert only.kind == "killed" and "rollout (process 3 " in only.summary


def test_jobs_that_only_share_a_folder_stay_apart(tmp_path):
    apart = [status(pid, "train", steps=9, kin=Lineage([f"node-{pid}"])) for pid in (2, 3)]
    found = current(read_statuses(ControlFolder(store(tmp_path, *apart)))[0])
    assert len({each.whole_job for each in found}) == 2 and analyse(tmp_path).roles == []


def test_a_slow_worker_has_a_lane_of_its_own(tmp_path):
    quick, slow = (lambda _, at: at < 0.2 and "generate"), (lambda _, at: at < 0.7 and "call_tool")
    workers = [("rollout", quick), ("rollout", slow), ("rollout", quick)]
    timetable(tmp_path, [("trainer", lambda _, at: at > 0.7 and "learn"), *workers])
    _, (name, apart), (_, others) = analyse(tmp_path).role_lanes.working.items()
    assert "call_tool" in name and (apart[len(apart) // 2], others[len(others) // 2]) == (1, 0)
