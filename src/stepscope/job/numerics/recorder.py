"""A window that looks at values. It takes the profiler's place, whose times it would spoil."""

import re
from pathlib import Path
from time import time_ns

from stepscope.config.model import Config
from stepscope.job.backends.backend import Export
from stepscope.job.numerics.first_step import FirstStepLook
from stepscope.job.numerics.inspector import Inspector
from stepscope.job.numerics.operators import FaultEvidence
from stepscope.job.numerics.parameters import Names
from stepscope.job.step_counter import counter
from stepscope.store.files import encode_document
from stepscope.store.numerics import FILE_NAME, VERSION, Inspection, ModuleSizes
from stepscope.util.unpatched import get_ident


class NumericsRecorder:
    any_thread_can_cut = True

    def __init__(self, config: Config, staging: Path, rank: int) -> None:
        self._folder, self._thread = staging / "numerics", get_ident()
        is_a_watch = config.watches_numerics
        self._inspector = Inspector(
            checks_all=not is_a_watch, saves_tensors=config.save_tensors, measures=not is_a_watch
        )
        self._found = Inspection(VERSION, rank, is_a_watch, counter.count, 0)
        self._files: dict[str, bytes] = {}
        self._first, FirstStepLook.inspector = FirstStepLook.inspector, None
        self._is_recording = False

    def judge_the_step(self) -> bool:
        """Judges the step that has just ended. Returns whether a watch has what it waits for."""
        if self._is_recording and self._found.first_step + self._found.steps < counter.count:
            self._found.steps += 1
            self._inspector.end_step()
        was_bad_at_once = self._first is not None and self._first.judge.is_done
        return self._found.is_a_watch and (self._inspector.is_done or was_bad_at_once)

    def prepare(self, first_step: int) -> None:
        pass

    def record(self, step: int) -> None:
        self._found.first_step, self._is_recording = step, True
        self._inspector.start()

    def mark(self, step: int) -> None:
        pass

    def can_cut(self, wait_s: float) -> bool:
        return True

    def stop(self, *, between_steps: bool) -> None:
        was_recording, self._is_recording = self._is_recording, False
        try:
            if was_recording and not between_steps and get_ident() == self._thread:
                self._inspector.look(self._inspector.judge.end_in_mid_step)
            if was_recording:
                self._inspector.look(self._sum_up, between_steps, even_if_off=True)
        finally:
            self._inspector.stop()

    def _sum_up(self, between_steps: bool) -> None:
        inspector, found = self._inspector, self._found
        lookers = [each for each in (self._first, inspector) if each is not None]
        evidence = [each for looker in lookers for each in looker.judge.evidence]
        if evidence and evidence[0].fault.spoiled_the_weights:
            evidence = [each for each in evidence if each.fault.phase != "earlier"] or evidence
        found.backward_passes = inspector.judge.passes
        found.met_compiled_code = any(each.met_compiled_code for each in lookers)
        if not evidence and inspector.parameters is None:
            return
        names = Names({key: by for each in lookers for key, by in each.callers.items()})
        for each in evidence:
            self._name(each, names)
            found.faults.append(each.fault)
        found.modules = [
            ModuleSizes(name, inspector.activations.get(key), inspector.gradients.get(key))
            for key, name in names.modules.items()
            if key in inspector.activations
        ]
        if between_steps and inspector.parameters is not None:
            found.parameters = inspector.parameters.summaries(names)

    def _name(self, evidence: FaultEvidence, names: Names) -> None:
        fault, check = evidence.fault, evidence.check
        if check is None:
            fault.module = names.parameters.get(evidence.parameter, ("",))[0]
            return
        fault.module = names.modules.get(check.site[1], "")
        # An Ascend dump is named by operator, place, task, stream and time.
        place = fault.module or (fault.stack[-1].function if fault.stack else "unknown")
        parts = (re.sub(r"\W+", "-", each).strip("-_")[-80:] for each in (fault.operator, place))
        stem = f"{'.'.join(parts)}.{fault.step}.{self._found.rank}.{time_ns() // 1000}"
        for index, (summary, content) in enumerate(zip(fault.inputs, check.files, strict=False)):
            if content is None:
                self._found.notes.append(f"Of the inputs, {summary.label} is too large to save.")
            else:
                summary.file = f"{stem}.input.{index}.ND.npy"
                self._files[summary.file] = content

    def leave_thread(self) -> None:
        self._inspector.stop()

    def forget(self) -> None:
        self._inspector.stop()

    def export(self, *, keep: bool) -> Export | None:
        if not keep:
            return None
        self._found.notes += self._inspector.notes
        self._folder.mkdir()
        for name, content in {FILE_NAME: encode_document(self._found), **self._files}.items():
            (self._folder / name).write_bytes(content)
        self._files.clear()
        return Export(self._folder, list(self._inspector.notes))

    def bytes_to_close(self, recorded_bytes: int) -> int:
        return 0
