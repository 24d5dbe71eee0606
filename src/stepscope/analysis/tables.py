"""A report as flat tables."""

from typing import Any

from msgspec.structs import asdict

from stepscope.analysis.ledger.table import Table
from stepscope.analysis.model.digest import DeviceTime, Digest, Operator
from stepscope.analysis.model.finding import Finding
from stepscope.util.wording import rank_text

Row = dict[str, Any]


def flatten(
    digests: list[Digest], findings: list[Finding], ledger: Table | None
) -> dict[str, list[Row]]:
    return {
        "findings": list(map(_finding, findings)),
        "ledger": [
            asdict(row) | {"where": "; ".join(map(str, row.where))}
            for row in (ledger.rows if ledger else ())
        ],
        "ranks": [
            {"rank": d.rank, "source": d.source, "steps": len(d.steps), **_device(d.device)}
            for d in digests
        ],
        "steps": [
            {"rank": d.rank, "step": step.step, "duration_us": step.duration_us}
            | {f"{phase}_us": time for phase, time in step.phases_us.items()}
            | _device(step.device)
            | {"peak_memory_bytes": step.peak_memory_bytes}
            for d in digests
            for step in d.steps
        ],
        "operators": [_operator(d, operator) for d in digests for operator in d.operators],
        "kernels": [_operator(d, kernel) for d in digests for kernel in d.kernels],
        "modules": [{"rank": d.rank} | asdict(module) for d in digests for module in d.modules],
        "memory": [
            {"rank": d.rank, "device": peak.device, "peak_bytes": peak.peak_bytes}
            | {"holder": holder.name, "bytes": holder.bytes}
            for d in digests
            for peak in d.memory
            for holder in peak.holders
        ],
    }


def _finding(finding: Finding) -> Row:
    return finding.to_dict() | {
        "ranks": rank_text(finding.ranks),
        "where": "; ".join(map(str, finding.where)),
        "call_path": " > ".join(finding.call_path),
    }


def _device(time: DeviceTime | None) -> Row:
    names = [name for name in DeviceTime.__struct_fields__ if name != "idle_causes_us"]
    return {f"device_{name}": getattr(time, name, None) for name in names}


def _operator(digest: Digest, operator: Operator) -> Row:
    figures = {
        key: getattr(operator, key) for key in ("name", "kind", "count", "self_us", "total_us")
    }
    shapes, source = (
        parts[0].name if parts else "" for parts in (operator.shapes, operator.sources)
    )
    return {"rank": digest.rank, **figures, "shapes": shapes, "source": source} | {
        "flops": float(operator.flops),
        "bytes": float(operator.bytes),
    }
