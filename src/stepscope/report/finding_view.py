"""A finding for the terminal."""

from stepscope.analysis.model.finding import Finding
from stepscope.base.stderr import printable


def finding_text(finding: Finding) -> str:
    share = f": {finding.share:.0%} of the {finding.share_of}" if finding.share_of else ""
    share += f" ({finding.share_low:.0%} to {finding.share_high:.0%})" * bool(share)
    lines = (
        f"{finding.summary}{share}.",
        f"  Evidence: {finding.evidence}",
        f"  Remedy: {finding.remedy}",
        *[f"  Called as: {' > '.join(finding.call_path)}"] * (len(finding.call_path) > 1),
    )
    return "\n".join(map(printable, lines))
