"""What torch.compile compiles again and why, what it gives up on, and where graphs break."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.metrics.sampled import SampledSteps
from stepscope.analysis.model.finding import SMALLEST_SHARE, Basis, Finding
from stepscope.analysis.model.profile import Sample, total_us
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.rules.sample_rule import cause, is_large
from stepscope.analysis.run.run_profile import RunProfile
from stepscope.base.units import duration_us
from stepscope.classify import Activity
from stepscope.store.samples import Frame, State
from stepscope.store.step_facts import CompiledFunction, GraphBreak

_RESUMES = "torch_dynamo_resume_in_"
_RUNS_GRAPHS = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch.fx")
_FEWEST_SAMPLES, _MOST_NAMED = 4, 3
_OFTEN = 3
_SMALLEST_FOR_BREAKS = 0.1


class Compiler(Rule):
    kinds = ("recompilation", "graph_break")
    needs = ("run",)

    def find(self, evidence: Evidence, causes: Sequence[Finding]) -> Iterator[Finding]:
        for timeline in evidence.timelines:
            known = timeline.header.compiler
            if known.functions or known.breaks:
                sampled = _since_the_last_compilation(timeline)
                for function in known.functions:
                    yield from _at_the_limit(sampled, function) if function.is_at_the_limit else ()
                yield from _breaks(sampled, known.breaks)

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        """Samples and traces see the compiler at work, and its own records tell on what."""
        theirs = [each for each in evidence.timelines if each.header.rank in finding.ranks]
        functions = [function for each in theirs for function in each.header.compiler.functions]
        if finding.kind == "long_steps":
            return next(filter(None, map(_in_place_of_long_steps, theirs)), finding)
        if finding.kind != "recompilation" or not functions:
            return finding
        if any(_sentence(_why(function)) in finding.evidence for function in functions):
            return finding
        worst = max(functions, key=lambda function: (function.is_at_the_limit, function.count))
        return replace(
            finding,
            summary=_summary(worst) + ", after compiling again and again" * worst.is_at_the_limit,
            evidence=f"{finding.evidence} {_sentence(_why(worst))}",
            remedy=_remedy(worst),
            where=list(dict.fromkeys([_place(worst.frame), *finding.where]))[:3],
        )

    def notes(self, evidence: Evidence, findings: Sequence[Finding]) -> Iterator[str]:
        named = {place for finding in findings for place in finding.where}
        for timeline in evidence.timelines[:1]:
            known = timeline.header.compiler
            for function in known.functions[:_MOST_NAMED]:
                is_often = function.is_at_the_limit or function.count >= _OFTEN
                if is_often and _place(function.frame) not in named:
                    yield f"{_summary(function)}. {_sentence(_why(function))} {_remedy(function)}"
            hot = known.breaks and _hot(_since_the_last_compilation(timeline), known.breaks)
            if hot and not any(finding.kind == "graph_break" for finding in findings):
                yield f"torch.compile's graph breaks at {_listed(hot)}. Its cost is not seen."


def _since_the_last_compilation(timeline: RunTimeline) -> SampledSteps:
    step = max((function.step for function in timeline.header.compiler.functions), default=0)
    periods = [period for period in timeline.periods if period.first_step + period.steps > step]
    return SampledSteps(RunProfile(timeline, periods or timeline.periods), timeline.header.rank)


def _in_place_of_long_steps(timeline: RunTimeline) -> Finding | None:
    """Beyond the limit, the steps that fit a compiled version are quick, and the rest are long."""
    if any(samples[0].activity not in classify.COMPUTE for samples, _ in timeline.long_step_excess):
        return None
    for function in (each for each in timeline.header.compiler.functions if each.is_at_the_limit):
        for found in _at_the_limit(_since_the_last_compilation(timeline), function):
            lost_s = sum(seconds for _, seconds in timeline.long_step_excess)
            saving_us = max(found.saving_us or 0, 1e6 * lost_s / max(timeline.steps, 1))
            return replace(found, evidence=_sentence(found.evidence), saving_us=saving_us)
    return None


def _place(frame: Frame) -> classify.Place:
    return classify.place(classify.with_modules([frame])[0])


def _depth_in(sample: Sample, function: Frame) -> int | None:
    """Finds the innermost call of the function, or of the rest of it after a graph break."""
    name = _bare_name(function)
    for depth in reversed(range(len(sample.stack))):
        frame = sample.stack[depth]
        if frame.file == function.file and _bare_name(frame) == name:
            return depth
    return None


def _bare_name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2].removeprefix(_RESUMES).partition("_at_")[0]


def _runs_a_graph(frames: Sequence[Frame]) -> bool:
    return any(f.module.startswith(_RUNS_GRAPHS) or classify.is_generated(f) for f in frames)


def _at_the_limit(sampled: SampledSteps, function: CompiledFunction) -> Iterator[Finding]:
    profile = sampled.profile
    uncompiled = [
        sample
        for sample in profile.samples
        if (depth := _depth_in(sample, function.frame)) is not None
        if not _runs_a_graph(sample.stack[depth:])
    ]
    own_us = total_us(uncompiled)
    if not own_us or own_us / profile.step_us * profile.count < _FEWEST_SAMPLES:
        return
    of_the_model = min(own_us / (total_us(profile.doing(Activity.MODEL)) or own_us), 1)
    with_backward_us = own_us + of_the_model * total_us(profile.doing(Activity.BACKWARD))
    seen = f"it and its backward take about {duration_us(with_backward_us)} a step uncompiled"
    seen += ", and the gain is a guess of half"
    if sampled.on_a_device:
        seen = "it runs uncompiled in the steps. What its kernels would gain is not known"
    elif not is_large(sampled, with_backward_us):
        return
    yield Finding(
        kind="recompilation",
        summary=_summary(function),
        evidence=f"{seen}. {_sentence(_why(function)).rstrip('.')}",
        remedy=_remedy(function),
        share=max(with_backward_us / 2 / profile.step_us, SMALLEST_SHARE),
        ranks=[sampled.rank],
        where=[_place(function.frame)],
        saving_us=None if sampled.on_a_device else with_backward_us / 2,
        basis=Basis.RUN_SAMPLES,
    )


def _summary(function: CompiledFunction) -> str:
    name = _place(function.frame)
    if function.is_at_the_limit:
        return f"{name} has hit torch.compile's recompile limit, and runs uncompiled for good"
    return f"torch.compile compiles {name} again and again"


def _why(function: CompiledFunction) -> str:
    guard = f", last over this guard: {function.guard}" * bool(function.guard)
    return f"it was compiled {function.count} times by step {function.step}{guard}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def _remedy(function: CompiledFunction) -> str:
    if "size mismatch" in function.guard or ".size()" in function.guard:
        return (
            "Compile with dynamic=True, mark that size with torch._dynamo.mark_dynamic, or pad "
            "the batches to a few sizes."
        )
    if not function.guard:
        return "Run with TORCH_LOGS=recompiles, which prints the guard that fails."
    return (
        "Keep what that guard checks the same from call to call: pass a changing number as a "
        "tensor, or move it out of the compiled function."
    )


def _hot(sampled: SampledSteps, breaks: Sequence[GraphBreak]) -> list[GraphBreak]:
    """Gives those whose function runs in the steps, the busiest line first."""
    samples = sampled.profile.samples
    hot = [b for b in breaks if any(_depth_in(sample, b.frame) is not None for sample in samples)]

    def on_its_line_us(each: GraphBreak) -> float:
        line = each.frame.file, each.frame.line
        return total_us(s for s in samples if any((f.file, f.line) == line for f in s.stack))

    return sorted(hot, key=on_its_line_us, reverse=True)


def _listed(breaks: Sequence[GraphBreak]) -> str:
    more = f", and {len(breaks) - _MOST_NAMED} more" * (len(breaks) > _MOST_NAMED)
    return ", ".join(f'{_place(b.frame)} for "{b.reason}"' for b in breaks[:_MOST_NAMED]) + more


def _breaks(sampled: SampledSteps, breaks: Sequence[GraphBreak]) -> Iterator[Finding]:
    """What a break is seen to cost is its part of the Python that enters and leaves graphs."""
    if not (hot := _hot(sampled, breaks)):
        return
    between = [
        sample
        for sample in sampled.profile.samples
        if sample.state is State.PYTHON and sample.activity is not Activity.COMPILATION
        if sample.stack and sample.stack[-1].module.startswith(_RUNS_GRAPHS[:2])
    ]
    lost_us = sampled.exposed_us(between) * len(hot) / (len(hot) + 1)
    if is_large(sampled, lost_us, _SMALLEST_FOR_BREAKS):
        yield cause(
            sampled,
            "graph_break",
            lost_us,
            None,
            summary=f"torch.compile's graph breaks in every step, at {_place(hot[0].frame)}",
            evidence=f"{duration_us(lost_us)} a step goes to leaving and entering graphs. They "
            f"break at {_listed(hot)}",
            remedy="Move those lines out of the compiled function. With fullgraph=True, torch "
            "explains each break.",
            where=[_place(each.frame) for each in hot[:_MOST_NAMED]],
        )
