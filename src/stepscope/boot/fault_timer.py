"""A process has one `faulthandler.dump_traceback_later`. If the job uses it, it is the job's."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

original: "Any" = None
_taken = False


def is_free() -> bool:
    """False too when we were not armed at start-up, and so cannot know."""
    return original is not None and not _taken


def notice_use(module: "ModuleType") -> None:
    global original
    original = module.dump_traceback_later

    def dump_traceback_later(*args: "Any", **kwargs: "Any") -> "Any":
        global _taken
        _taken = True
        return original(*args, **kwargs)

    dump_traceback_later.__doc__ = original.__doc__
    vars(module)["dump_traceback_later"] = dump_traceback_later
