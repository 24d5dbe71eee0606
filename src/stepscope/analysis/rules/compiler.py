"""What torch.compile compiles again and why, what it gives up on, and where graphs break."""

from collections.abc import Iterator, Sequence
from dataclasses import replace as copy
from math import inf

from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import UNKNOWN
from stepscope.analysis.ledger.table import PASSES, Ledger
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.finding import ITS_TIME, Finding, Urgency
from stepscope.analysis.model.profile import Sample, total_us
from stepscope.analysis.rules.rule import OF_AN_IDLE_DEVICE, Rule, split_off, with_no_figure
from stepscope.classify import Activity
from stepscope.store.job_facts import CompiledFunction, GraphBreak
from stepscope.store.samples import Frame, ThreadState

_RESUMES = "torch_dynamo_resume_in_"
_RUNS_GRAPHS = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch.fx")
_FEWEST_SAMPLES, _MOST_NAMED = 4, 3
_OFTEN = 3


class CompilerRule(Rule):
    kinds = ("recompilation", "graph_break")
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        # Ranks compile alike, so the first one stands for all.
        for timeline in evidence.timelines[:1]:
            known, samples = timeline.header.compiler, _since_the_last_compilation(timeline)
            for function in (each for each in known.functions if each.is_at_the_limit):
                yield from _at_the_limit(ledger, timeline, samples, function)
            yield from _breaks(ledger, samples, known.breaks)

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        """Samples and traces see the compiler at work, and its own records tell on what."""
        theirs = [each for each in evidence.timelines if each.header.rank in finding.ranks]
        functions = [function for each in theirs for function in each.header.compiler.functions]
        if finding.kind != "recompilation" or not functions:
            return finding
        if any(_sentence(_why(function)) in finding.evidence for function in functions):
            return finding
        worst = max(functions, key=lambda function: (function.is_at_the_limit, function.count))
        return replace(
            finding,
            claim="defect",
            summary=_summary(worst)
            + (", after compiling again and again" if worst.is_at_the_limit else ""),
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


def _since_the_last_compilation(timeline: RunTimeline) -> list[Sample]:
    known = timeline.header.compiler
    if not known.functions and not known.breaks:
        return []
    blocks = timeline.within(max((function.step for function in known.functions), default=0), inf)
    later = (
        copy(sample, us=sample.us * sample.share_within(blocks))
        for sample in timeline.profile.samples
        if sample.activity is not Activity.COMPILATION
    )
    return [sample for sample in later if sample.us]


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


def _at_the_limit(
    ledger: Ledger, timeline: RunTimeline, samples: list[Sample], function: CompiledFunction
) -> Iterator[Finding]:
    uncompiled = [
        sample
        for sample in samples
        if (depth := _depth_in(sample, function.frame)) is not None
        if not _runs_a_graph(sample.stack[depth:])
    ]
    own_us, by_activity = total_us(uncompiled), grouped(samples, lambda sample: sample.activity)
    of_the_model = min(own_us / (total_us(by_activity.get(Activity.MODEL, ())) or own_us or 1), 1)
    own_us += of_the_model * total_us(by_activity.get(Activity.BACKWARD, ()))
    share, seen = own_us / (total_us(samples) or 1) / 2, "It runs uncompiled in the steps"
    found = split_off(
        ledger,
        "recompilation",
        share * ledger.step_us,
        (*PASSES, "user_code"),
        _summary(function),
        f"{seen}. The gain of {ITS_TIME} is a guess: half of it and its backward. "
        + _sentence(_why(function)),
        _remedy(function),
        claim="defect",
        where=[_place(function.frame)],
    )
    is_seen = timeline.profile.count_of(uncompiled) >= _FEWEST_SAMPLES
    if is_seen and not timeline.on_a_device and share >= thresholds.COST:
        yield found
    else:
        said = f"{f'{seen}. ' if is_seen else ''}What compiling it would gain is not known."
        found = with_no_figure(found, f"{said} {_sentence(_why(function))}")
        yield found if is_seen else replace(found, urgency=Urgency.COMES_SECOND)


def _summary(function: CompiledFunction) -> str:
    name = _place(function.frame)
    if function.is_at_the_limit:
        return f"{name} has hit torch.compile's recompile limit, and runs uncompiled for good"
    return f"torch.compile compiles {name} again and again"


def _why(function: CompiledFunction) -> str:
    guard = f", last over this guard: {function.guard}" if function.guard else ""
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


def _hot(samples: list[Sample], breaks: Sequence[GraphBreak]) -> list[GraphBreak]:
    """Gives those whose function runs in the steps, the busiest line first."""
    hot = [b for b in breaks if any(_depth_in(sample, b.frame) is not None for sample in samples)]

    def on_its_line_us(each: GraphBreak) -> float:
        line = each.frame.file, each.frame.line
        return total_us(s for s in samples if any((f.file, f.line) == line for f in s.stack))

    return sorted(hot, key=on_its_line_us, reverse=True)


def _listed(breaks: Sequence[GraphBreak]) -> str:
    more = f", and {len(breaks) - _MOST_NAMED} more" if len(breaks) > _MOST_NAMED else ""
    return ", ".join(f'{_place(b.frame)} for "{b.reason}"' for b in breaks[:_MOST_NAMED]) + more


def _breaks(
    ledger: Ledger, samples: list[Sample], breaks: Sequence[GraphBreak]
) -> Iterator[Finding]:
    # What a break is seen to cost is its part of the Python that enters and leaves graphs.
    if not (hot := _hot(samples, breaks)):
        return
    between = (
        sample
        for sample in samples
        if sample.state is ThreadState.PYTHON and sample.stack
        if sample.stack[-1].module.startswith(_RUNS_GRAPHS[:2])
    )
    share = total_us(between) / total_us(samples) * len(hot) / (len(hot) + 1)
    if share >= thresholds.FROM_A_TRACE["graph_break"]:
        yield split_off(
            ledger,
            "graph_break",
            share * ledger.step_us,
            (*OF_AN_IDLE_DEVICE, UNKNOWN) if ledger.sees_the_device else ("forward", "user_code"),
            f"torch.compile's graph breaks in every step, at {_place(hot[0].frame)}",
            f"{ITS_TIME} a step goes to leaving and entering graphs. They break at {_listed(hot)}.",
            "Move those lines out of the compiled function. With fullgraph=True, torch explains "
            "each break.",
            where=[_place(each.frame) for each in hot[:_MOST_NAMED]],
        )
