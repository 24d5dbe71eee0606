"""Which of the user's functions owns the time of some samples.

Library frames are folded into the user's call, and the training loop, which contains everything,
owns only what is written in it. From there the search goes down while one callee has most of it,
and stops above a helper that several callers share.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from stepscope import classify
from stepscope.analysis.model.profile import Loop, Sample, share_in, total_us
from stepscope.classify import Function, Origin, Place, Purpose, Stack
from stepscope.store.samples import Frame, ThreadState

K = TypeVar("K", bound=Hashable)
LoopDepth = Callable[[Stack], int]
_DOMINANT = 0.65
_NEARBY_LINES = 3
_MOST_PLACES = 3
_LONGEST_PATH = 5
_PROOF = {Purpose.CHECKPOINT: 0.1, Purpose.LOGGING: 0.5, Purpose.DATA: 0.2}
_METHODS_THAT_WORK = (".forward", ".__call__", ".transform", ".apply")


@dataclass
class Owner:
    samples: list[Sample]
    # From the loop down to the frame that owns the time, each at its busiest line.
    path: list[Frame]
    # What that frame calls most of the time: a helper, or code that is not the user's.
    callees: list[Frame] = field(default_factory=list)
    # False where a framework or a DataLoader makes the call, with no frame of the user's in it.
    is_users: bool = True

    @property
    def us(self) -> float:
        return total_us(self.samples)

    @property
    def purpose(self) -> Purpose | None:
        """Tells what the function is for, by the libraries that it calls.

        A part of its time is proof enough, since such a call has work of its own around it.
        """
        begin = classify.function_of(self.path[0]) if self.path else None
        below = {}
        for stack in {sample.stack for sample in self.samples}:
            calls = list(map(classify.function_of, stack))
            below[stack] = classify.purposes(
                stack[calls.index(begin) + 1 if begin in calls else 0 :]
            )
        for purpose, least in _PROOF.items():
            if total_us(s for s in self.samples if purpose in below[s.stack]) > least * self.us:
                return purpose
        return None

    @property
    def callee(self) -> Frame | None:
        """Names the most telling callee: a transform or a layer, or else what the user called."""
        named = [frame for frame in self.callees if not classify.is_anonymous(frame)]
        libraries = [frame for frame in named if classify.origin(frame) is not Origin.RUNTIME]
        working = [frame for frame in libraries if frame.function.endswith(_METHODS_THAT_WORK)]
        public = [frame for frame in named if not classify.is_a_wrapper(frame)]
        return next(iter([*working[-1:], *public]), None)

    @property
    def helper(self) -> Function | None:
        """Gives the function of the user's that it calls most of the time, if any."""
        own = (frame for frame in self.callees[:1] if classify.origin(frame) is Origin.USER)
        return next(map(classify.function_of, own), None)

    @property
    def where(self) -> list[Place]:
        frames, callee = self.path[::-1], self.callee
        if callee is not None and classify.origin(callee) is not Origin.RUNTIME:
            if not self.is_users:
                frames.insert(0, callee)
            elif classify.origin(callee) is Origin.PACKAGE:
                frames.insert(1, callee)
        return list(dict.fromkeys(map(classify.place, frames)))[:_MOST_PLACES]

    @property
    def name(self) -> str:
        unknown = "code that is not yours" if self.samples else "code whose stacks were not read"
        return str(self.where[0]) if self.where else unknown

    @property
    def call_path(self) -> list[str]:
        helpers = [f for f in self.callees[:1] if classify.origin(f) is Origin.USER]
        frames = [*self.path, *dict.fromkeys(filter(None, [*helpers, self.callee]))]
        frames = [frame for frame in frames if not classify.is_anonymous(frame)]
        return [str(classify.place(frame)) for frame in frames[-_LONGEST_PATH:]]

    @property
    def inside(self) -> str:
        """Gives the words on its callee, for the evidence."""
        if self.callee is None or [place := classify.place(self.callee)] == self.where[:1]:
            return ""
        if classify.origin(self.callee) is Origin.USER:
            return f", mostly inside {place}"
        return f", mostly inside {place.function} of {classify.package(self.callee)}"


class CallIndex(Protocol):
    """Holds what is known of all the samples of a process, of which some are to be shared out."""

    loop: Loop

    @property
    def helpers(self) -> frozenset[Function]: ...


def nothing_is_the_loop(stack: Stack) -> int:
    return 0


def owners(
    samples: Sequence[Sample], calls: CallIndex, depth: LoopDepth | None = None
) -> list[Owner]:
    """Shares out the samples, the largest first. `depth` takes the place of the training loop."""
    split = _splits(samples, calls, depth or calls.loop.depth, models=False)
    called = [sample for sample in samples if split[sample.stack].own]
    found = list(_in_the_loop([s for s in samples if not split[s.stack].own], split))
    for group in grouped(called, lambda s: classify.function_of(split[s.stack].frame(0))).values():
        found += _descend(group, 0, split)
    return sorted(found, key=lambda owner: -owner.us)


def outer_owners(samples: Sequence[Sample], calls: CallIndex) -> list[Owner]:
    """Finds the owners from the loop inwards, without following a call of the model into
    the model.
    """
    cut = [
        replace(each, stack=classify.outside_the_model(each.stack))
        if each.activity is classify.Activity.MODEL
        else each
        for each in samples
    ]
    return owners(cut, calls)


def innermost_owners(samples: Sequence[Sample], calls: CallIndex) -> list[Owner]:
    """Finds the owners from the innermost call outwards.

    In a model each module answers for itself, even one of a library's.
    """
    split = _splits(samples, calls, calls.loop.depth, models=True)
    called = [sample for sample in samples if split[sample.stack].own]
    found = list(_in_the_loop([s for s in samples if not split[s.stack].own], split))
    for group in grouped(called, lambda s: classify.function_of(split[s.stack].frame(-1))).values():
        found.append(_owner(group, split, -1))
    return sorted(found, key=lambda owner: -owner.us)


def grouped(samples: Iterable[Sample], key: Callable[[Sample], K]) -> dict[K, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return dict(groups)


class _Split:
    """Holds the indices of the user's frames in a stack: those in the loop, and those below it."""

    def __init__(self, stack: Stack, depth: int, *, models: bool) -> None:
        self.stack, self.depth = stack, depth
        named = [
            (i, classify.origin(f))
            for i, f in enumerate(stack)
            if not classify.is_anonymous(f) and not (i and _is_its_callers_lambda(f, stack[i - 1]))
        ]
        possible = [i for i, origin in named if origin in (Origin.USER, Origin.PACKAGE)]
        self.loop = [index for index in possible if index < depth]
        # Where a framework runs the loop, the user's call of it, such as `fit`, holds everything.
        runs_it = max((i for i, o in named if i < depth and o is not Origin.RUNTIME), default=-1)
        self.is_users_loop = runs_it in self.loop
        self.loop_line = [runs_it] if runs_it >= 0 else []
        below = [index for index in possible if index >= depth]
        # An installed package is the user's if it holds the loop, or is the first below it.
        packages = {classify.package(stack[index]) for index in self.loop + below[:1]}
        self.own = [
            index
            for index, origin in named
            if index >= depth
            and (
                origin is Origin.USER
                or (origin is Origin.PACKAGE and classify.package(stack[index]) in packages)
                or (models and origin is not Origin.RUNTIME and classify.is_a_layer(stack[index]))
            )
        ]

    def frame(self, level: int) -> Frame:
        return self.stack[self.own[level]]


def _is_its_callers_lambda(frame: Frame, caller: Frame) -> bool:
    """Tells a lambda of the caller's, such as the key of a sort.

    One that a library calls has no other place than its own.
    """
    return frame.function == f"{caller.function}.<locals>.<lambda>" and frame.file == caller.file


Splits = dict[Stack, _Split]


def _splits(
    samples: Sequence[Sample], calls: CallIndex, depth: LoopDepth, *, models: bool
) -> Splits:
    found = {s: _Split(s, depth(s), models=models) for s in {sample.stack for sample in samples}}
    for split in found.values():
        while len(split.own) > 1 and classify.function_of(split.frame(-1)) in calls.helpers:
            split.own.pop()
    return found


def _descend(samples: list[Sample], level: int, split: Splits) -> Iterator[Owner]:
    deeper = [sample for sample in samples if len(split[sample.stack].own) > level + 1]
    callees = grouped(deeper, lambda s: classify.function_of(split[s.stack].frame(level + 1)))
    largest = max(callees.values(), key=total_us, default=[])
    if total_us(largest) >= _DOMINANT * total_us(samples) > 0:
        taken = set(largest)
        yield from _descend(largest, level + 1, split)
        yield from _descend([sample for sample in samples if sample not in taken], level, split)
    elif samples:
        yield _owner(samples, split, level)


def _owner(samples: list[Sample], split: Splits, level: int) -> Owner:
    busiest = max(grouped(samples, lambda s: split[s.stack].frame(level)).values(), key=total_us)
    typical = split[_commonest(busiest)]
    indices = [
        *(typical.loop_line if typical.is_users_loop else ()),
        *typical.own[: level + 1 or None],
    ]
    below = [(s.stack[split[s.stack].own[level] + 1 :], s.us) for s in samples]
    path = [typical.stack[index] for index in indices]
    # A function that calls itself, or a wrapper around it, is one place.
    path = list({classify.function_of(frame): frame for frame in path}.values())
    return Owner(samples, path, _dominant_calls(below))


def _in_the_loop(samples: list[Sample], split: Splits) -> Iterator[Owner]:
    """Groups by line and by call. Neighbouring lines of plain Python count as one piece of code."""

    def call_of(sample: Sample) -> tuple[Frame | None, tuple[str, str] | None]:
        parts = split[sample.stack]
        callee = next(
            (f for f in sample.stack[parts.depth :] if not classify.is_anonymous(f)), None
        )
        line = sample.stack[parts.loop_line[0]] if parts.loop_line else None
        return line, None if callee is None else classify.function_of(callee)

    pieces: list[tuple[Frame | None, list[Sample]]] = []
    calls = grouped(samples, call_of).items()
    for (line, _), group in sorted(calls, key=lambda call: _position(call[0][0])):
        plain = line is not None and share_in(group, ThreadState.PYTHON) > _DOMINANT
        plain = plain and all(split[s.stack].loop_line == [split[s.stack].depth - 1] for s in group)
        last = pieces[-1][0] if pieces else None
        if plain and line and last and _are_neighbours(last, line):
            pieces[-1] = line, pieces[-1][1] + group
        else:
            pieces.append((line if plain else None, group))
    for _, group in pieces:
        typical = split[_commonest(max(grouped(group, call_of).values(), key=total_us))]
        callees = _dominant_calls([(s.stack[split[s.stack].depth :], s.us) for s in group])
        direct = typical.loop[-1:] == [typical.depth - 1]
        is_users = direct and group[0].activity is not classify.Activity.LOADER
        yield Owner(group, [typical.stack[index] for index in typical.loop_line], callees, is_users)


def _position(line: Frame | None) -> tuple[str, str, int]:
    return ("", "", 0) if line is None else (line.file, line.function, line.line)


def _are_neighbours(first: Frame, second: Frame) -> bool:
    same = classify.function_of(first) == classify.function_of(second)
    return same and second.line - first.line <= _NEARBY_LINES


def _commonest(samples: list[Sample]) -> Stack:
    return Counter(sample.stack for sample in samples).most_common(1)[0][0]


def _dominant_calls(stacks: list[tuple[Stack, float]]) -> list[Frame]:
    """Finds the chain of calls that holds more than half of the time."""
    chain: list[Frame] = []
    half = sum(us for _, us in stacks) / 2
    while True:
        by_function = defaultdict(list)
        for stack, us in stacks:
            if len(stack) > len(chain):
                by_function[classify.function_of(stack[len(chain)])].append((stack, us))
        stacks = max(by_function.values(), key=lambda same: sum(us for _, us in same), default=[])
        if sum(us for _, us in stacks) <= half:
            return chain
        chain.append(Counter(stack[len(chain)] for stack, _ in stacks).most_common(1)[0][0])
