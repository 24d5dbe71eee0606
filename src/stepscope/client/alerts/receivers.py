"""Where a message goes. No error's text has the address, which holds a secret."""

import hashlib
import http.client
import json
import subprocess
import time
import urllib.error
import urllib.request
from base64 import b64encode
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import unquote_to_bytes, urlsplit

from stepscope.client.alerts.message import Message, for_address
from stepscope.errors import StepscopeError

_ANSWER_WITHIN_S, _LONGEST_WAIT_S = 10.0, 60.0
_MAY_PASS = (408, 425, 429)


class Receiver(Protocol):
    @property
    def id(self) -> str:
        """Those that tell one receiver do so once between them."""

    def send(self, message: Message, patience_s: float) -> None: ...


class _Refusal(StepscopeError):
    """To try again would change nothing."""


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET, with no message."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _short_hash(text: str) -> str:
    """It is too short to confirm a guess of the text."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


class Webhook:
    def __init__(self, url: str) -> None:
        parts, self.id = urlsplit(url.strip()), _short_hash(url.strip())
        user, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "stepscope"}
        if user:
            self._headers["Authorization"] = f"Basic {b64encode(unquote_to_bytes(user)).decode()}"

    def send(self, message: Message, patience_s: float) -> None:
        deadline, wait_s = time.monotonic() + patience_s, 0.5
        while True:
            try:
                return self._post(json.dumps(for_address(message, self._url)).encode())
            except StepscopeError as error:
                if isinstance(error, _Refusal) or time.monotonic() + wait_s > deadline:
                    raise
            time.sleep(wait_s)
            wait_s = min(1.5 * wait_s, _LONGEST_WAIT_S)

    def _post(self, body: bytes) -> None:
        try:
            request = urllib.request.Request(self._url, body, self._headers)
            opener = urllib.request.build_opener(_NoRedirect)
            with opener.open(request, timeout=_ANSWER_WITHIN_S) as response:
                answer = response.read(4096)
        except urllib.error.HTTPError as error:
            kind = StepscopeError if error.code >= 500 or error.code in _MAY_PASS else _Refusal
            raise kind(f"the receiver answered with status {error.code}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            why = getattr(cause, "strerror", None) or type(cause).__name__
            raise StepscopeError(f"the receiver cannot be reached ({why})") from None
        # Feishu and DingTalk refuse a message with status 200 and a code.
        with suppress(ValueError, AttributeError):
            code = json.loads(answer).get("errcode") or json.loads(answer).get("code")
            if isinstance(code, int) and code and "event" not in json.loads(body):
                raise StepscopeError(f"the receiver refused the message, with code {code}")


class Command:
    """It is run once, and never ended: it may be half way through requeuing a job."""

    def __init__(self, command: str) -> None:
        self._command, self.id = command, _short_hash(command)

    def send(self, message: Message, patience_s: float) -> None:
        done = subprocess.run(self._command, shell=True, input=json.dumps(message).encode() + b"\n")
        if done.returncode:
            raise StepscopeError(f"the command ended with code {done.returncode}")
