"""Builds the record of a process that a window samples from outside."""

import time

from stepscope.store.run_log import Stack
from stepscope.store.samples import Frame, Process, Thread


class SampledProcess:
    def __init__(self, pid: int, main_name: str) -> None:
        self._threads = {pid: Thread(main_name, main=True)}
        self.record = Process(pid, threads=[*self._threads.values()])
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[Stack, int] = {}

    def add(self, threads: dict[int, tuple[Stack, int]], period_s: float) -> None:
        """Takes the stack and the state of each thread, by the kernel's number for it."""
        for number, (stack, state) in threads.items():
            if number not in self._threads:
                self._threads[number] = Thread(f"thread {number}", main=False)
                self.record.threads.append(self._threads[number])
            thread = self._threads[number]
            thread.sample.append(len(self.record.time_ns))
            thread.stack.append(self._number(stack))
            thread.state.append(int(state))
        self.record.time_ns.append(time.time_ns())
        self.record.weight_us.append(int(period_s * 1e6))

    def _number(self, stack: Stack) -> int:
        record, frames = self.record, self._frames
        if stack not in self._stacks:
            self._stacks[stack] = len(record.stacks)
            for frame in stack:
                if frames.setdefault(frame, len(frames)) == len(record.frames):
                    record.frames.append(frame)
            record.stacks.append([frames[frame] for frame in stack])
        return self._stacks[stack]
