"""Keeps secrets out of what is stored or shown: variables, messages, commands and source."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

from stepscope.util.environment import ALERT_URL
from stepscope.util.stderr import as_unicode

HIDDEN = "(hidden)"
_WORDS = (
    r"key|token(?!izers)|secret|passw|passphrase|_pwd|credential|auth|cookie|bearer"
    r"|(?<![a-z0-9])(pass|pwd?|[as]k|sig|signature)(?![a-z0-9])"
)
_SECRET_NAME = re.compile(_WORDS, re.IGNORECASE)
# A secret's name, a well-known prefix, or a long run of letters and digits.
_SECRET_VALUE = re.compile(
    rf"(?i:{_WORDS}|\bbasic\s|sig\w*\s*[=:])"
    r"|\b(pk|hf|gh[opsu]|glpat|xox[abp])[-_][\w-]{8}|\bA[KS]IA[A-Z0-9]{12}|-----BEGIN"
    r"|(?=[A-Za-z+/]*\d)[A-Za-z0-9+/]{32}|(?=[A-Za-z]*\d)[A-Za-z0-9]{20}|[A-Za-z]{32}"
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-"
)
_USER_IN_A_URL = re.compile(r"(?<=://)\S*@|^[^\s:@]+:(?!//)\S+@")
_LONGEST_VALUE = 200

# In running text, "key" and "token" mostly mean something else, so their values must look secret.
_SURELY = (
    r"(?:pass(?:word|wd|phrase)|(?<![a-z])(?:pass(?!: )|pwd?)|secret|credentials?"
    r"|authorization|cookie"
    r"|(?:api|access|account|app|client|license|master|private|secret|signing|subscription)"
    r"[-_ ]?key(?:[-_]?id)?"
    r"|(?:access|api|auth|bearer|hf|hub|refresh|security|session)[-_ ]?token)"
)
_PERHAPS = r"(?:token|key|auth|signature)"
# The first joins a name to its value in text or code, and the second a flag in a command.
_IS = r"""(?:\\?["']\]?)?(?::\s*str)?[ \t]*(?:=>|[=:]=?)[ \t]*"""
_THEN = r"""(?:["'], ?|[ \t]+(?!-))"""
_VALUE = (
    r"""(?P<secret>[bfru\\]?"[^"\n]*"?|[bfru]?'[^'\n]*'?"""
    r"""|(?:[^\s,;&)\]}"']|[,;&](?=[^\s=]+(?:\s|$)))+)"""
)
_LOOKS_SECRET = (
    r"""(?P<secret>(?=["']?[\w+/=-]*[a-z])(?=["']?[\w+/=-]*\d)["']?[\w+/=-]{8,}["']?(?![\w.]))"""
)
# Each has the group `secret`. They are compiled at their first use, which is never in the job.
_IN_TEXT = (
    r"(?s)(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$))",
    r"(?<=://)(?P<secret>[^\s/:@\"']*:(?!\d+(?:/|\b[^@\s]*(?:\s|$)))[^\s\"']*|[^\s/\"']+)(?=@)",
    r"(?:://|url: /)[^\s?\"'<>]{0,2000}\?(?P<secret>[^\s\"'<>)]+)",
    r"(?:hooks\.slack\.com/\w+|/api/webhooks|/bot/v2/hook|/webhookb2|/hooks)/"
    r"(?P<secret>(?![\w/]+\.py)[\w/@.-]{16,})",
    r"(?i)\b(?:bearer|basic|token) (?P<secret>(?=[\w.~+/-]*[\d=])[\w.~+/=-]{12,})",
    r"""(?i)authorization: ?(?P<secret>(?:[a-z]+ )?[^\s"';]+)""",
    r"""(?i)cookie: ?(?P<secret>[^\s"';]+(?:; ?[^\s"';]+)*)""",
    # As curl and mysql take them, and as scp does.
    rf"""(?<![\w-])(?:-u|--user)(?:{_THEN}|=)["']?[^\s:"']+:(?P<secret>[^\s"']+)""",
    r"""(?<![\w-])-p(?P<secret>(?=[^\s"']*[A-Za-z])(?=[^\s"']*[A-Z\d!@#$%])[^\s"']{6,})""",
    r"""(?<![^\s"'=])[\w.-]+:(?!//)(?P<secret>[^\s"'@/]+)@[\w.-]""",
    r"(?i)\b(?:http)?(?:basic|digest)?auth ?=? ?\((?P<secret>[^()\n]+)\)",
    rf"(?i){_SURELY}{_IS}(?!None\b|True\b|False\b|YES\)|NO\)){_VALUE}",
    rf"(?i)--[\w.-]{{0,40}}?(?:{_SURELY}|[-]token|[-]key)(?:{_THEN}|=){_VALUE}",
    rf"(?i){_PERHAPS}(?:{_IS}|{_THEN}(?=[\w\"'+/=-]{{16}})){_LOOKS_SECRET}",
    r"(?<![\w-])(?P<secret>(?:sk|pk|gh[opsur]|github_pat|glpat|xox[abp]|wandb_v1)[-_][\w-]{16,}"
    r"|hf_[A-Za-z0-9]{16,}|A[KS]IA[A-Z0-9]{12,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,})",
    # A long random word, unless it is part of a path or a symbol of C++.
    r"(?<![\w/.+-])(?P<secret>[0-9a-f]{32,}|(?=[a-zA-Z0-9+/]*[a-z])(?=[a-zA-Z0-9+/]*[A-Z])"
    r"(?=(?:[a-zA-Z+/]*\d){3})[a-zA-Z0-9+][a-zA-Z0-9+/]{27,}={0,2})(?![\w/+-]|\.\w)",
)
_LONGEST_TEXT = 8000


def without_secrets(name: str, value: str) -> str:
    value = _USER_IN_A_URL.sub("", value[: 10 * _LONGEST_VALUE])
    if name == "LD_PRELOAD":
        value = " ".join(map(os.path.basename, re.split("[ :]", value)))
    if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
        return HIDDEN
    return as_unicode(value[:_LONGEST_VALUE])


@lru_cache(1024)
def redacted(text: str) -> str:
    """Hides what looks like a secret, and the secrets in this process's environment.

    The result is Unicode, which a file's name need not be. To redact it again changes nothing.
    """
    text = text[:_LONGEST_TEXT]
    for value in _secrets_in_the_environment():
        text = text.replace(value, HIDDEN)
    for pattern in _IN_TEXT:
        text = re.sub(pattern, _hide, text)
    return text.encode(errors="backslashreplace").decode()


def redacted_command(words: Sequence[str]) -> list[str]:
    return [_redacted_after(words[max(n - 2, 0) : n], word) for n, word in enumerate(words)]


def _redacted_after(before: Sequence[str], word: str) -> str:
    # The words before it may be all that shows it to be a secret, as in `-u name:password`.
    flag = rf"(?i)-[\w.-]*(?:{_SURELY}|-token|-key|_token)"
    if before and re.fullmatch(flag, before[-1]) and not word.startswith("--"):
        return HIDDEN
    context, start = " ".join(before)[-_LONGEST_VALUE:], word[:_LONGEST_VALUE]
    return redacted(word) if redacted(f"{context} {start}").endswith(redacted(start)) else HIDDEN


def _hide(match: "re.Match[str]") -> str:
    start, end = match.span("secret")
    if match.string.startswith(HIDDEN, start) or match["secret"] == HIDDEN[1:-1]:
        return match[0]
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _secrets_in_the_environment() -> list[str]:
    """Lists the secrets in the environment, the longest first.

    A path, a number or a plain word under such a name is no secret.
    """
    found = (
        value
        for name, value in os.environ.items()
        if len(value) >= 6 and (name == ALERT_URL or _SECRET_NAME.search(name))
        if not value.startswith("/")
        if re.search(f"(?i){_SURELY}", name) or not re.fullmatch(r"\d+|[A-Za-z_]{0,15}", value)
    )
    return sorted(found, key=len, reverse=True)
