"""From the sources of requests to the runner, on the control thread."""

from stepscope.agent import room
from stepscope.agent.config_file import ConfigFile
from stepscope.agent.context import Context
from stepscope.agent.daemon_source import DaemonSource
from stepscope.agent.runner import Runner
from stepscope.agent.team import Team
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request


def has_room(request: Request, context: Context) -> bool:
    config = request.config
    if request.start_step == 0:
        return True
    if why := room.why_no_room(context.prof_dir(config), config.disk_cap_mb):
        context.ledger.outcome(request.id, "refused", f"no window opens: {why}")
    return why is None


class Intake:
    def __init__(
        self, context: Context, runner: Runner, team: Team | None, *, daemon: bool
    ) -> None:
        self._context = context
        self._runner = runner
        self._team = team
        self._file = ConfigFile(context)
        align = (lambda text: AS_SOON_AS_POSSIBLE) if team is None else team.align
        self.daemon = DaemonSource(context, align) if daemon else None
        self._at_launch = True

    def poll(self) -> None:
        team, at_launch, self._at_launch = self._team, self._at_launch, False
        reads_file = team is None or team.node.leads or at_launch
        if reads_file and (request := self._file.poll()) and has_room(request, self._context):
            if team is None:
                self._runner.submit(request)
            elif at_launch:
                self._runner.submit(team.propose_at_launch(request))
            else:
                team.propose(request)
        if team is not None:
            for arrived in team.receive(self._runner.phase):
                if isinstance(arrived, Request):
                    self._runner.submit(arrived)
        # The daemon hands a request to each process that its operator has named, and to no other.
        request = None if self.daemon is None else self.daemon.poll(self._runner.state)
        if request is not None and has_room(request, self._context):
            self._runner.submit(request)

    def close(self) -> None:
        if self.daemon is not None:
            self.daemon.close()
