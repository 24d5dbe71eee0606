"""Keeps what CANN has logged of a process, since that log stays on the node."""

from pathlib import Path

from stepscope.base.redaction import redacted
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.writer import ControlWriter
from stepscope.store import cann_log
from stepscope.store.files import encode_document


def save(process: JobProcess, writer: ControlWriter) -> None:
    """An earlier process may have had the same id, as in a container."""
    if process.facts.device != "NPU":
        return
    folder, since = Path(process.hello.launch.cwd, process.hello.cann_logs), process.hello.started
    try:
        paths = sorted(folder.glob(f"*/plog/plog-{process.pid}_*.log"))
        recent = [path for path in paths if path.is_file() and path.stat().st_mtime >= since]
        lines = [line for path in recent for line in cann_log.telling_lines(path)]
    except OSError as error:
        process.event_log.warn(f"CANN's log cannot be read: {error}", loud=False)
        return
    if lines := [
        each._replace(text=redacted(each.text)) for each in lines if each.time >= since - 1
    ]:
        kept = cann_log.KeptLines(cann_log.VERSION, lines)
        writer.publish_evidence(cann_log.KEPT, encode_document(kept))
