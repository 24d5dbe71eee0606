"""From traces to tables to findings. Never imports torch."""

from stepscope.analysis.diff import Diff, compare
from stepscope.analysis.report import Report, analyse

__all__ = ["Diff", "Report", "analyse", "compare"]
