"""An inspection of dumps for the terminal, with the verdict last, where a long list leaves it."""

from stepscope.base.stderr import printable
from stepscope.base.units import counted
from stepscope.dump.inspection import Inspection, TensorSummary
from stepscope.report.text import table

_HEADER = ("", "shape", "type", "layout", "min", "max", "mean", "NaN", "Inf", "")


def inspection_text(inspection: Inspection) -> str:
    parts = [
        f"{printable(operator.name)}\n"
        + table(_HEADER, list(map(_row, operator.tensors)), left=(0, 1, 2, 3, 9))
        for operator in inspection.operators
    ]
    return "\n\n".join([*parts, printable(_verdict(inspection))])


def _row(tensor: TensorSummary) -> tuple[object, ...]:
    figures = ("-" if x is None else f"{x:.6g}" for x in (tensor.min, tensor.max, tensor.mean))
    remark = f"padding counts: {tensor.problem}" if tensor.problem else ""
    described = (f"  {tensor.tensor}", list(tensor.shape), tensor.type, tensor.layout)
    return (*described, *figures, tensor.nan, tensor.inf, remark)


def _verdict(inspection: Inspection) -> str:
    operator = inspection.first_non_finite
    if operator is None:
        return (
            f"Every output of the {counted(len(inspection.operators), 'operator')} read is finite."
        )
    output, inputs = operator.non_finite("output")[0], operator.non_finite("input")
    if inputs:
        cause = f"Its {inputs[0].tensor} was not finite either, so the cause may lie before it."
    elif any(tensor.tensor.startswith("input") for tensor in operator.tensors):
        cause = "Its inputs were finite."
    else:
        cause = "Its inputs were not dumped."
    counts = f"{output.nan} NaN and {output.inf} Inf"
    return f"First non-finite output: {operator.name}, {output.tensor}, with {counts}. {cause}"
