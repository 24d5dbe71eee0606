"""The message about an incident, and its shape for each kind of chat."""

import html
import re
from collections.abc import Callable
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
# WeCom counts bytes of UTF-8, and Discord characters. The others take all that four parts can be.
_WECOM_BYTES, _DISCORD_CHARACTERS = 2048, 2000
_DISCORD = re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+$")
_NO_EMBEDS = 1 << 2


def about(job: Job, finding: Finding, event: str, count: int = 1) -> Message:
    """`event` is "incident", "repeated", "ended", "recovered" or "test"."""
    parts = [f"{job.name}: {finding.summary}.", finding.evidence, finding.remedy]
    parts += [f"For the whole report: stepscope report {job.path}"] * (event == "incident")
    text = "\n".join(shortened(printable(part), _LONGEST_PART) for part in parts if part)
    known = {name: getattr(job, name) for name in ("path", "run", "owner", "health", "command")}
    ours = {"version": VERSION, "event": event, "text": text, "job": job.name, "job_id": job.id}
    return finding.to_dict() | ours | known | {"count": count}


def for_address(message: Message, url: str) -> Message:
    """A chat goes by the path, since companies have hosts of their own for some."""
    path, text = urlsplit(url).path.rstrip("/"), message["text"].replace("@", f"@{_JOINER}")
    without_tags = text.replace("<", f"<{_JOINER}")
    if "/open-apis/bot/" in path:
        return {"msg_type": "text", "content": {"text": without_tags}}
    if path.endswith("/robot/send"):
        return {"msgtype": "text", "text": {"content": text}, "at": {"isAtAll": False}}
    if path.endswith("/cgi-bin/webhook/send"):
        content = _cut(without_tags, _WECOM_BYTES, lambda each: len(each.encode()))
        return {"msgtype": "text", "text": {"content": content}}
    if _DISCORD.search(path):
        plain = re.sub(r"(?m)[\\*_~`|\[<>#]|^-", r"\\\g<0>", text)
        content = _cut(plain, _DISCORD_CHARACTERS, lambda each: len(each.encode("utf-16-le")) // 2)
        return {"content": content, "allowed_mentions": {"parse": []}, "flags": _NO_EMBEDS}
    if "/webhookb2/" in path:
        return _card_for_teams(text)
    if path.endswith("/paths/invoke"):  # A workflow may post the card, or read our own keys.
        scalars = {key: value for key, value in message.items() if not isinstance(value, list)}
        return scalars | {"text": html.escape(text, quote=False)} | _card_for_teams(text)
    return message | {"text": html.escape(text, quote=False), "mrkdwn": False}


def _card_for_teams(text: str) -> Message:
    """A TextRun, unlike a TextBlock, knows no Markdown."""
    body = [
        {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]}
        for line in text.split("\n")
    ]
    card = {"type": "AdaptiveCard", "version": "1.4", "body": body}
    kind = "application/vnd.microsoft.card.adaptive"
    return {"type": "message", "attachments": [{"contentType": kind, "content": card}]}


def _cut(text: str, most: int, size: Callable[[str], int]) -> str:
    """The longest lines give way, so that each part keeps its beginning."""
    lines, width = text.split("\n"), len(text)
    while size(text) > most:
        width = int(0.95 * width)
        text = "\n".join(shortened(line, width) for line in lines)
    return text
