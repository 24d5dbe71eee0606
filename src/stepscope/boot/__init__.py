"""What runs as Python starts, in every process that has one of our variables."""

from stepscope.util import private_imports


def arm(*, again: bool = False) -> None:
    private_imports.load("stepscope.job.arming").arm(again=again)
