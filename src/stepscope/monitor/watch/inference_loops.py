"""Finds the user's loops that run the model with no gradient, by a stack and its source."""

from stepscope import classify
from stepscope.classify import Activity, Origin
from stepscope.host.frames import Frames
from stepscope.store.run_log import InferenceLoop, Stack

_MOST_LOOPS, _MOST_STACKS = 16, 2000


class InferenceLoops:
    def __init__(self, frames: Frames, found: list[InferenceLoop]) -> None:
        """It adds to `found`."""
        self._frames, self._found = frames, found
        self._seen: set[Stack] = set()

    def observe(self, stack: Stack) -> None:
        if classify.activity(stack) is not Activity.MODEL or len(self._seen) > _MOST_STACKS:
            return
        if (calls := classify.outside_the_model(stack)) in self._seen:
            return
        self._seen.add(calls)
        own = [f for f in calls if classify.origin(f) in (Origin.USER, Origin.PACKAGE)]
        outlines = [(frame, self._frames.outline(frame.file)) for frame in reversed(own)]
        in_a_block = any(outline.has_no_gradients(frame.line) for frame, outline in outlines)
        loops = [
            InferenceLoop(frame.file, frame.function, *loop)
            for frame, outline in outlines * (in_a_block or classify.has_no_gradients(calls))
            for loop in outline.loops_around(frame.line)
        ]
        # The innermost that feeds back, as when tokens are drawn within a loop over prompts.
        for loop in sorted(loops, key=lambda loop: not loop.feeds_back)[:1]:
            if loop not in self._found and len(self._found) < _MOST_LOOPS:
                self._found.append(loop)
