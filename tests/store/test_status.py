import json

from stepscope.classify.health import read_statuses
from stepscope.store.control import ControlFolder


def test_a_status_file_with_a_wrong_type_is_named(job):
    (job.control / "status/other.json").write_text(json.dumps(job.status() | {"rank": "one"}))
    statuses, problems = read_statuses(ControlFolder(job.control))
    assert len(statuses) == 1 and "other.json" in problems[0] and "rank" in problems[0]
