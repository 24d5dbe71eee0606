"""The message about an incident, and its shape for each kind of chat."""

import html
from typing import Any
from urllib.parse import urlsplit

from stepscope.analysis.model.finding import Finding
from stepscope.base.stderr import printable
from stepscope.base.units import shortened
from stepscope.report.jobs_view import Job

VERSION = 1
Message = dict[str, Any]
_LONGEST_PART = 900
# It shows as nothing, and keeps a chat from taking what follows for a mention or a tag.
_JOINER = "\u2060"


def about(job: Job, finding: Finding, event: str) -> Message:
    """`event` is "incident", "recovered" or "test"."""
    parts = [f"{job.name}: {finding.summary}.", finding.evidence, finding.remedy]
    parts += [f"For the whole report: stepscope report {job.path}"] * (event == "incident")
    text = "\n".join(shortened(printable(part), _LONGEST_PART) for part in parts if part)
    known = {name: getattr(job, name) for name in ("path", "run", "owner", "health")}
    ours = {"version": VERSION, "event": event, "text": text, "job": job.name, "job_id": job.id}
    return finding.to_dict() | ours | known


def for_address(message: Message, url: str) -> Message:
    """Feishu and DingTalk go by the path, since companies have hosts of their own for them."""
    path, text = urlsplit(url).path, message["text"].replace("@", f"@{_JOINER}")
    if "/open-apis/bot/" in path:
        return {"msg_type": "text", "content": {"text": text.replace("<", f"<{_JOINER}")}}
    if path.rstrip("/").endswith("/robot/send"):
        return {"msgtype": "text", "text": {"content": text}, "at": {"isAtAll": False}}
    return message | {"text": html.escape(text, quote=False), "mrkdwn": False}
