"""The last status of ranks that leave together, with each order of events forced."""

import time

import pytest

from stepscope.agent.context import Context
from stepscope.agent.ledger import Ledger
from stepscope.agent.publisher import Publisher
from stepscope.agent.team import Team
from stepscope.cluster.identity import Identity
from stepscope.store.control import ControlFolder
from stepscope.store.status import VERSION, Status


def status(team, rank, state):
    known = {"version": VERSION, "updated": time.time(), "run": team.node.run, "outcomes": []}
    return dict.fromkeys(Status.__required_keys__) | known | {"rank": rank, "state": state}


@pytest.mark.parametrize("follower_is_done", [True, False])
def test_a_rank_that_leaves_during_its_leaders_last_write_is_heard(tmp_path, follower_is_done):
    during_write = []

    def join(rank):
        who = Identity("node", rank + 1, "job", rank, world_size=2, local_size=2)
        context = Context(who, Ledger(), ControlFolder(tmp_path), tmp_path, "")

        def write(name, content):
            Publisher(context).publish_node(name, content)
            if during_write:
                during_write.pop()()

        team = Team(context, write)
        team.heartbeat(status(team, rank, "recording"))
        return team

    leader, follower = join(0), join(1)
    last = status(follower, 1, "exited")
    if follower_is_done:
        during_write.append(lambda: follower.heartbeat(last, leaving=True))
    else:
        during_write.append(lambda: follower.census.report(last))
    leader.heartbeat(status(leader, 0, "exited"), leaving=True)
    if not follower_is_done:
        follower.heartbeat(last, leaving=True)

    assert [found["state"] for found in leader.census.everyone()] == ["exited", "exited"]
    assert not leader.node.room.exists()
