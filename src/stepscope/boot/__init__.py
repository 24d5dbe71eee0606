"""What runs as Python starts, in every process that has one of our variables."""

from stepscope.base import private_imports


def arm(*, again: bool = False) -> None:
    private_imports.load("stepscope.boot.arming").arm(again=again)
