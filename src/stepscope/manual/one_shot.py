"""Profile one step, then end the process, as torch_npu's `Profile` does."""

import atexit
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from stepscope.errors import describe
from stepscope.job.backends import user_profiler
from stepscope.job.backends.registry import ACCELERATORS
from stepscope.store.capture import check_writable
from stepscope.util.guard import guarded
from stepscope.util.stderr import say
from stepscope.util.wording import did_you_mean

if TYPE_CHECKING:
    from stepscope.manual.one_shot_recorders import OneShotRecorder

_SHARED = ("record_shapes", "profile_memory", "with_stack")
_TORCH = ("enabled", "use_cuda", "with_flops", "use_kineto", "use_cpu", "use_npu_simple")
_KEYWORDS = {"TORCH": (*_SHARED, *_TORCH), "ASCEND_PROFILER": (*_SHARED, "activities", "schedule")}


class Profile:
    """One per process: a later call returns the first. Put `start` and `end` around each step."""

    _only: ClassVar["Profile | None"] = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Profile":
        return Profile._only or super().__new__(cls)

    def __init__(
        self,
        start_step: int = 10,
        save_path: str | os.PathLike[str] = "./npu_profiling",
        profile_type: str | None = None,
        use_npu: bool = True,
        record_shape: bool = True,
        experimental_config: Any = None,
        *,
        exit_after: bool = True,
        count_from: int = 0,
        **kwargs: Any,
    ) -> None:
        _check(start_step, count_from, profile_type, kwargs)
        given = (
            count_from,
            start_step,
            save_path,
            profile_type,
            use_npu,
            record_shape,
            exit_after,
            kwargs,
        )
        if Profile._only is not None:
            if given not in (self._given, (0, 10, "./npu_profiling", None, True, True, True, {})):
                say("there is one Profile in a process, so the first one's arguments stand")
            return
        self._given: tuple[Any, ...] = given
        self._kind = profile_type if kwargs.get("enabled", True) else None
        self._folder = _usable(save_path) if self._kind else Path()
        self._start_step, self._exit_after = start_step, exit_after
        self._use_npu, self._ascend = use_npu, experimental_config
        self._options = {"record_shapes": record_shape} | kwargs
        self._count_from = self._step = count_from
        self._in_step = False
        self._shot: OneShotRecorder | None = None
        self._failure: str | None = None
        self._pid = os.getpid()
        atexit.register(self._at_exit)
        Profile._only = self

    def start(self) -> None:
        if self._in_step:
            raise RuntimeError("Profile.start() was called twice, with no end() in between")
        self._in_step = True
        if self._kind is None or self._step < self._start_step:
            return
        if self._shot is None and not self._claim():
            if self._step == self._start_step:
                say("another profiler is running, so Profile takes the first step after it")
            return
        with guarded(self._fail):
            from stepscope.manual.one_shot_recorders import make_recorder

            self._shot = self._shot or make_recorder(
                self._kind, self._folder, self._use_npu, self._ascend, self._options
            )
            self._shot.begin(self._step)

    def end(self) -> None:
        if not self._in_step:
            raise RuntimeError("Profile.end() was called with no start() before it")
        self._in_step = False
        self._step += 1
        if self._kind is not None and (self._failure or (self._shot and self._shot.is_last_step())):
            self._finish()
            if self._exit_after:
                sys.exit(1 if self._failure else 0)

    def _claim(self) -> bool:
        import_module("torch")
        user_profiler.watch(ACCELERATORS)
        return user_profiler.claim()

    def _fail(self, why: str) -> None:
        self._failure = self._failure or why

    def _finish(self) -> None:
        shot, self._shot, self._kind = self._shot, None, None
        try:
            with guarded(self._fail):
                if shot is not None:
                    say(f"saved the profile to {shot.save()}")
        finally:
            user_profiler.release()
        if self._failure:
            say(f"Profile failed: {self._failure}")

    def _at_exit(self) -> None:
        if self._kind is None or os.getpid() != self._pid:
            return
        if self._shot is not None:
            self._finish()
        else:
            say(
                f"Profile took nothing: the job ended after {self._step - self._count_from} "
                f"steps, and start_step, which counts from {self._count_from}, "
                f"is {self._start_step}"
            )


def _check(start_step: object, first: int, kind: object, keywords: dict[str, Any]) -> None:
    if type(first) is not int or first not in (0, 1):
        raise ValueError(f"count_from is {first!r}, expected 0 or 1")
    if not isinstance(start_step, int) or isinstance(start_step, bool) or start_step < first:
        raise ValueError(f"start_step is {start_step!r}, expected a whole number from {first}")
    if kind not in (None, *_KEYWORDS):
        raise ValueError(f'profile_type is {kind!r}, expected None, "TORCH" or "ASCEND_PROFILER"')
    known = sorted({k for name, some in _KEYWORDS.items() if kind in (None, name) for k in some})
    for keyword in keywords:
        if keyword not in known:
            hint = did_you_mean(keyword, known) or f" It takes {', '.join(known)}."
            raise ValueError(f"profile_type {kind!r} takes no keyword {keyword!r}.{hint}")
    if kind == "ASCEND_PROFILER":
        try:
            import_module("torch_npu.profiler")
        except ImportError as error:
            raise ValueError(f'profile_type "ASCEND_PROFILER" needs torch_npu ({error})') from None


def _usable(save_path: str | os.PathLike[str]) -> Path:
    try:
        if not os.fspath(save_path).strip():
            raise ValueError("it is empty")
        folder = Path(save_path).expanduser().absolute()
        check_writable(folder, None)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"save_path {str(save_path)!r} is unusable: {describe(error)}") from None
    return folder
