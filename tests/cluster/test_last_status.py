"""The last status of ranks that leave together, with each order of events forced."""

import time

import pytest
from msgspec.structs import fields

from stepscope.cluster.coordinator import Coordinator
from stepscope.runtime.context import Context
from stepscope.runtime.event_log import EventLog
from stepscope.runtime.identity import Identity
from stepscope.runtime.writer import ControlWriter
from stepscope.store.control import ControlFolder
from stepscope.store.status import VERSION, Status


def status(member, rank, state):
    known = {"version": VERSION, "updated": time.time(), "run": member.node.run, "outcomes": []}
    known |= {"host": "node", "pid": rank + 1, "job": "job", "world_size": 2, "mode": "file"}
    known |= {"daemons": {}, "step": 0, "warnings": [], "rank": rank, "state": state}
    return Status(**{field.name: None for field in fields(Status) if field.required} | known)


@pytest.mark.parametrize("follower_is_done", [True, False])
def test_a_rank_that_leaves_during_its_leaders_last_write_is_heard(tmp_path, follower_is_done):
    during_write = []

    def join(rank):
        who = Identity("node", rank + 1, "job", rank, world_size=2, local_size=2)
        context = Context(who, EventLog(), ControlFolder(tmp_path), tmp_path, "")

        def write(name, content):
            ControlWriter(context).publish_node(name, content)
            if during_write:
                during_write.pop()()

        member = Coordinator(context, write)
        member.heartbeat(status(member, rank, "recording"))
        return member

    leader, follower = join(0), join(1)
    last = status(follower, 1, "exited")
    if follower_is_done:
        during_write.append(lambda: follower.heartbeat(last, leaving=True))
    else:
        during_write.append(lambda: follower.node_status.report(last))
    leader.heartbeat(status(leader, 0, "exited"), leaving=True)
    if not follower_is_done:
        follower.heartbeat(last, leaving=True)

    assert [found.state for found in leader.node_status.everyone()] == ["exited", "exited"]
    assert not leader.node.local_folder.exists()
