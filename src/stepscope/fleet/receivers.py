"""Where a message goes. No error's text has the address, which holds a secret."""

import html
import http.client
import json
import math
import re
import subprocess
import time
import urllib.request
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, Protocol
from urllib.parse import unquote_to_bytes, urlsplit

from stepscope.analysis.model.finding import Finding
from stepscope.errors import StepscopeError
from stepscope.report.jobs import Job
from stepscope.util.environment import receiver_id
from stepscope.util.stderr import printable
from stepscope.util.wording import shortened

# The message about an incident, and its shape for each kind of chat.


VERSION = 1
Message = dict[str, Any]
_LONGEST_PART = 900
# It shows as nothing, and keeps a chat from taking what follows for a mention or a tag.
_JOINER = "\u2060"
# WeCom counts bytes of UTF-8, and Discord characters. The others take all that four parts can be.
_WECOM_BYTES, _DISCORD_CHARACTERS = 2048, 2000
_DISCORD = re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+$")
_NO_EMBEDS = 1 << 2


def message_about(job: Job, finding: Finding, event: str, count: int = 1) -> Message:
    """Builds the message about an incident.

    `event` is "incident", "repeated", "ended", "recovered" or "test".
    """
    parts = [f"{job.name}: {finding.summary}.", finding.evidence, finding.remedy]
    if event == "incident":
        parts.append(f"For the whole report: stepscope report {job.path}")
    text = "\n".join(shortened(printable(part), _LONGEST_PART) for part in parts if part)
    known = {name: getattr(job, name) for name in ("path", "run", "owner", "health", "command")}
    ours = {"version": VERSION, "event": event, "text": text, "job": job.name, "job_id": job.id}
    return finding.to_dict() | ours | known | {"count": count}


def for_address(message: Message, url: str) -> Message:
    """Shapes a message for the chat at that address.

    A chat goes by the path, since companies have hosts of their own for some.
    """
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
    # A TextRun, unlike a TextBlock, knows no Markdown.
    body = [
        {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]}
        for line in text.split("\n")
    ]
    card = {"type": "AdaptiveCard", "version": "1.4", "body": body}
    kind = "application/vnd.microsoft.card.adaptive"
    return {"type": "message", "attachments": [{"contentType": kind, "content": card}]}


def _cut(text: str, most: int, size: Callable[[str], int]) -> str:
    # The longest lines give way, so that each part keeps its beginning.
    lines, width = text.split("\n"), len(text)
    while size(text) > most:
        width = int(0.95 * width)
        text = "\n".join(shortened(line, width) for line in lines)
    return text


# A receiver that has the message may take long over it, and would get a second one if we gave up.
_CONNECTS_WITHIN_S, _ANSWERS_WITHIN_S, _LONGEST_REST_S = 5.0, 300.0, 3600.0
_MAY_PASS = (408, 425, 429)
_OF_A_TEAMS_CONNECTOR = re.compile(rb"returned HTTP error (\d{3})")


class DeliveryError(StepscopeError):
    def __init__(
        self,
        why: str,
        retry_after_s: float = 0,
        *,
        is_final: bool = False,
        has_arrived: bool = False,
    ) -> None:
        # It is final if this sender need not try again, and has arrived if nobody may.
        super().__init__(why)
        self.retry_after_s, self.is_final, self.has_arrived = retry_after_s, is_final, has_arrived


class Receiver(Protocol):
    @property
    def id(self) -> str:
        """Names the receiver. Those that tell one receiver do so once between them."""

    def send(self, message: Message, on_its_way: Callable[[], None]) -> None:
        """Tries once, and raises a Failure. It calls back before it waits for the answer."""


class _Http(http.client.HTTPConnection):
    def __init__(self, on_its_way: Callable[[], None], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._on_its_way = on_its_way

    def getresponse(self) -> http.client.HTTPResponse:
        self._on_its_way()
        self.sock.settimeout(_ANSWERS_WITHIN_S)
        return super().getresponse()


class _Https(_Http, http.client.HTTPSConnection):
    pass


class _HttpHandler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    def __init__(self, on_its_way: Callable[[], None]) -> None:
        super().__init__()
        self._on_its_way = on_its_way

    def http_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(_Http, self._on_its_way), req)

    def https_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(partial(_Https, self._on_its_way), req)


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET, with no message."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhook:
    def __init__(self, url: str) -> None:
        parts, self.id = urlsplit(url.strip()), receiver_id(url)
        user, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "stepscope"}
        if user:
            self._headers["Authorization"] = f"Basic {b64encode(unquote_to_bytes(user)).decode()}"

    def send(self, message: Message, on_its_way: Callable[[], None] = lambda: None) -> None:
        document = for_address(message, self._url)
        body = json.dumps(document, ensure_ascii=False).encode(errors="replace")
        try:
            request = urllib.request.Request(self._url, body, self._headers)
            opener = urllib.request.build_opener(_HttpHandler(on_its_way), _NoRedirect)
            with opener.open(request, timeout=_CONNECTS_WITHIN_S) as response:
                answer, rest_s = response.read(65536), _seconds(response.headers["Retry-After"])
        except urllib.error.HTTPError as error:
            raise DeliveryError(
                f"the receiver answered with status {error.code}",
                _seconds(error.headers["Retry-After"]),
                is_final=error.code < 500 and error.code not in _MAY_PASS,
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            why = getattr(cause, "strerror", None) or type(cause).__name__
            raise DeliveryError(f"the receiver cannot be reached ({why})") from None
        if why := _error_in(answer, is_feishus="msg_type" in document):
            raise DeliveryError(f"the receiver refused the message, with {why}", rest_s)


def _seconds(retry_after: str | None) -> float:
    # The header has either seconds or a date.
    seconds = 0.0
    with suppress(TypeError, ValueError):
        seconds = parsedate_to_datetime(retry_after or "").timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(retry_after or seconds)
    return min(max(seconds, 0), _LONGEST_REST_S) if math.isfinite(seconds) else 0


def _error_in(answer: bytes, *, is_feishus: bool) -> str | None:
    """Chats refuse a message with status 200. Their own words may quote the address."""
    if match := _OF_A_TEAMS_CONNECTOR.search(answer):
        return f"code {int(match[1])}"
    with suppress(ValueError, AttributeError, RecursionError):
        said = json.loads(answer)
        # To others, `code` may be a status of HTTP's, or 1 for success.
        code = said.get("code") if is_feishus or said.get("code") not in range(400) else 0
        for each in (said.get("errcode"), code):
            if isinstance(each, int) and each:
                return f"code {each}"
        if said.get("ok") is False or said.get("success") is False or said.get("error"):
            return "an error in its answer"
    return None


class Command:
    """It is run once, and never ended: it may be half way through requeuing a job."""

    def __init__(self, command: str) -> None:
        self._command, self.id = command, receiver_id(command)

    def send(self, message: Message, on_its_way: Callable[[], None]) -> None:
        done = subprocess.run(self._command, shell=True, input=json.dumps(message).encode() + b"\n")
        if done.returncode:
            why = f"the command ended with code {done.returncode}"
            raise DeliveryError(why, is_final=True, has_arrived=True)
