"""Which of the user's functions owns the time of some samples.

Library frames are folded into the user's call, and the training loop, which contains everything,
owns only what is written in it. From there the search goes down while one callee has most of it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from stepscope.analysis.model import code
from stepscope.analysis.model.code import Origin, Stack
from stepscope.analysis.model.digest import Place
from stepscope.analysis.model.profile import Sample, share_in, total_us
from stepscope.store.samples import Frame, State

K = TypeVar("K", bound=Hashable)
LoopDepth = Callable[[Stack], int]
_DOMINANT = 0.65
_NEARBY_LINES = 3
_MOST_PLACES = 3
_LONGEST_PATH = 5
_METHODS_THAT_WORK = (".forward", ".__call__", ".transform", ".apply")


@dataclass
class Owner:
    samples: list[Sample]
    # From the loop down to the frame that owns the time, each at its busiest line.
    path: list[Frame]
    # What that frame calls most of the time, which is not the user's.
    callees: list[Frame] = field(default_factory=list)
    # False where a framework or a DataLoader makes the call, with no frame of the user's in it.
    is_users: bool = True

    @property
    def us(self) -> float:
        return total_us(self.samples)

    @property
    def callee(self) -> Frame | None:
        """The one that tells most: a transform or a layer, or else what the user called."""
        named = [frame for frame in self.callees if not code.is_anonymous(frame)]
        libraries = [frame for frame in named if code.origin(frame) is not Origin.RUNTIME]
        working = [frame for frame in libraries if frame.function.endswith(_METHODS_THAT_WORK)]
        public = [frame for frame in named if not code.is_a_wrapper(frame)]
        return next(iter([*working[-1:], *public]), None)

    @property
    def where(self) -> list[Place]:
        frames, callee = self.path[::-1], self.callee
        if callee is not None and code.origin(callee) is not Origin.RUNTIME:
            if not self.is_users:
                frames.insert(0, callee)
            elif code.origin(callee) is Origin.PACKAGE:
                frames.insert(1, callee)
        return list(dict.fromkeys(map(code.place, frames)))[:_MOST_PLACES]

    @property
    def name(self) -> str:
        return str(self.where[0]) if self.where else "code that is not yours"

    @property
    def call_path(self) -> list[str]:
        frames = [*self.path, *filter(None, [self.callee])]
        return [str(code.place(frame)) for frame in frames[-_LONGEST_PATH:]]

    @property
    def inside(self) -> str:
        """For the evidence."""
        if self.callee is None or (place := code.place(self.callee)) == self.where[0]:
            return ""
        return f", mostly inside {place.function} of {code.package(self.callee)}"


def nothing_is_the_loop(stack: Stack) -> int:
    return 0


def owners(samples: Sequence[Sample], loop_depth: LoopDepth) -> list[Owner]:
    """They share out the samples. The largest comes first."""
    split = {stack: _Split(stack, loop_depth(stack)) for stack in {s.stack for s in samples}}
    called = [sample for sample in samples if split[sample.stack].own]
    found = list(_in_the_loop([s for s in samples if not split[s.stack].own], split))
    for group in grouped(called, lambda s: code.function_of(split[s.stack].frame(0))).values():
        found += _descend(group, 0, split)
    return sorted(found, key=lambda owner: -owner.us)


def innermost_owners(samples: Sequence[Sample], loop_depth: LoopDepth) -> list[Owner]:
    """For a model, where each module answers for itself. It may be a library's."""
    split = {
        stack: _Split(stack, loop_depth(stack), models=True) for stack in {s.stack for s in samples}
    }
    called = [sample for sample in samples if split[sample.stack].own]
    found = list(_in_the_loop([s for s in samples if not split[s.stack].own], split))
    for group in grouped(called, lambda s: code.function_of(split[s.stack].frame(-1))).values():
        found.append(_owner(group, split, -1))
    return sorted(found, key=lambda owner: -owner.us)


def grouped(samples: Iterable[Sample], key: Callable[[Sample], K]) -> dict[K, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return dict(groups)


class _Split:
    """A stack's frames that are the user's, by their indices: in the loop, and below it."""

    def __init__(self, stack: Stack, depth: int, *, models: bool = False) -> None:
        self.stack, self.depth = stack, depth
        named = [(i, code.origin(f)) for i, f in enumerate(stack) if not code.is_anonymous(f)]
        possible = [i for i, origin in named if origin in (Origin.USER, Origin.PACKAGE)]
        self.loop = [index for index in possible if index < depth]
        below = [index for index in possible if index >= depth]
        # An installed package is the user's if it holds the loop, or is the first below it.
        packages = {code.package(stack[index]) for index in self.loop + below[:1]}
        self.own = [
            index
            for index, origin in named
            if index >= depth
            and (
                origin is Origin.USER
                or (origin is Origin.PACKAGE and code.package(stack[index]) in packages)
                or (models and origin is not Origin.RUNTIME and code.is_a_layer(stack[index]))
            )
        ]

    def frame(self, level: int) -> Frame:
        return self.stack[self.own[level]]


Splits = dict[Stack, _Split]


def _descend(samples: list[Sample], level: int, split: Splits) -> Iterator[Owner]:
    deeper = [sample for sample in samples if len(split[sample.stack].own) > level + 1]
    callees = grouped(deeper, lambda s: code.function_of(split[s.stack].frame(level + 1)))
    largest = max(callees.values(), key=total_us, default=[])
    if total_us(largest) >= _DOMINANT * total_us(samples) > 0:
        taken = set(largest)
        yield from _descend(largest, level + 1, split)
        samples = [sample for sample in samples if sample not in taken]
    if samples:
        yield _owner(samples, split, level)


def _owner(samples: list[Sample], split: Splits, level: int) -> Owner:
    busiest = max(grouped(samples, lambda s: split[s.stack].frame(level)).values(), key=total_us)
    typical = split[_commonest(busiest)]
    indices = [*typical.loop[-1:], *typical.own[: level + 1 or None]]
    below = [(s.stack[split[s.stack].own[level] + 1 :], s.us) for s in samples]
    path = [typical.stack[index] for index in indices]
    # A function that calls itself, or a wrapper around it, is one place.
    path = list({code.function_of(frame): frame for frame in path}.values())
    return Owner(samples, path, _dominant_calls(below))


def _in_the_loop(samples: list[Sample], split: Splits) -> Iterator[Owner]:
    """By line and by call. Neighbouring lines of plain Python are one piece of code."""

    def call_of(sample: Sample) -> tuple[Frame | None, tuple[str, str] | None]:
        parts = split[sample.stack]
        callee = next((f for f in sample.stack[parts.depth :] if not code.is_anonymous(f)), None)
        line = sample.stack[parts.loop[-1]] if parts.loop else None
        return line, None if callee is None else code.function_of(callee)

    pieces: list[tuple[Frame | None, list[Sample]]] = []
    calls = grouped(samples, call_of).items()
    for (line, _), group in sorted(calls, key=lambda call: _position(call[0][0])):
        plain = line is not None and share_in(group, State.PYTHON) > _DOMINANT
        plain = plain and all(split[s.stack].loop[-1] == split[s.stack].depth - 1 for s in group)
        last = pieces[-1][0] if pieces else None
        if plain and line and last and _are_neighbours(last, line):
            pieces[-1] = line, pieces[-1][1] + group
        else:
            pieces.append((line if plain else None, group))
    for _, group in pieces:
        typical = split[_commonest(max(grouped(group, call_of).values(), key=total_us))]
        callees = _dominant_calls([(s.stack[split[s.stack].depth :], s.us) for s in group])
        direct = typical.loop[-1:] == [typical.depth - 1]
        is_users = direct and group[0].activity is not code.Activity.LOADER
        yield Owner(group, [typical.stack[index] for index in typical.loop[-1:]], callees, is_users)


def _position(line: Frame | None) -> tuple[str, str, int]:
    return ("", "", 0) if line is None else (line.file, line.function, line.line)


def _are_neighbours(first: Frame, second: Frame) -> bool:
    same = code.function_of(first) == code.function_of(second)
    return same and second.line - first.line <= _NEARBY_LINES


def _commonest(samples: list[Sample]) -> Stack:
    return Counter(sample.stack for sample in samples).most_common(1)[0][0]


def _dominant_calls(stacks: list[tuple[Stack, float]]) -> list[Frame]:
    """The chain of calls that holds more than half of the time."""
    chain: list[Frame] = []
    half = sum(us for _, us in stacks) / 2
    while True:
        by_function = defaultdict(list)
        for stack, us in stacks:
            if len(stack) > len(chain):
                by_function[code.function_of(stack[len(chain)])].append((stack, us))
        stacks = max(by_function.values(), key=lambda same: sum(us for _, us in same), default=[])
        if sum(us for _, us in stacks) <= half:
            return chain
        chain.append(Counter(stack[len(chain)] for stack, _ in stacks).most_common(1)[0][0])
