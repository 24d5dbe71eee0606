"""From the bytes of a config, as people really save and type it, to plain data."""

import json
import re
from typing import Any

from stepscope.errors import ConfigError

MAX_BYTES = 1 << 20
_CUT_SHORT_S = 5.0
_MALFORMED_S = 1.0

# Each branch also matches when left unclosed, which keeps the scan linear.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_STRING_OR_NOISE = re.compile(
    _STRING + r"|(?P<comment>(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z))"
    r"|(?P<space>[\u00a0\u200b\u3000\ufeff])|(?P<word>\b(?i:true|false|null|none)\b)"
)
_STRING_OR_TRAILING_COMMA = re.compile(_STRING + r"|(?P<comma>,(?=\s*[}\]]))")


def parse(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_BYTES:
        raise ConfigError("the file is larger than the limit of 1 MiB.")
    text = _STRING_OR_NOISE.sub(_clean, decode(raw).replace("\r\n", "\n").replace("\r", "\n"))
    text = _STRING_OR_TRAILING_COMMA.sub(lambda m: " " if m["comma"] else m[0], text)
    try:
        data = json.loads(text, object_pairs_hook=_unique_keys, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        raise _syntax_error(text, error) from None
    except RecursionError:
        raise ConfigError("the JSON is nested too deeply.") from None
    except ValueError:
        raise ConfigError("a number has too many digits.") from None
    if not isinstance(data, dict):
        raise ConfigError('expected a JSON object, such as {"start_step": -1, "active": 3}.')
    return data


def decode(raw: bytes) -> str:
    """Decodes a file as `json.loads` would."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"byte {error.start} is not valid {error.encoding.upper()}. Save the file as UTF-8.",
            settle_s=_CUT_SHORT_S if error.end == len(raw) else _MALFORMED_S,
        ) from None


def _clean(match: re.Match[str]) -> str:
    # Every replacement keeps its length, so errors point at the user's own line and column.
    if match["word"]:
        return match[0].lower().replace("none", "null")
    if match["comment"] or match["space"]:
        return re.sub(r"[^\n]", " ", match[0])
    return match[0]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise ConfigError(
                f"key {quote(key)} is given twice, as {quote(data[key])} and {quote(value)}."
            )
        data[key] = value
    return data


def _no_constant(name: str) -> None:
    raise ConfigError(f"{name} is not a JSON value.")


def _syntax_error(text: str, error: json.JSONDecodeError) -> ConfigError:
    if not text.strip():
        return ConfigError("the file is empty.", settle_s=_CUT_SHORT_S)
    place = f"line {error.lineno}, column {error.colno}"
    bare = re.sub(_STRING, "", text)
    if bare.count("{") > bare.count("}") and "\n" not in text[error.pos :].strip():
        return ConfigError(f"the JSON ends too early, at {place}.", settle_s=_CUT_SHORT_S)
    found = text[error.pos :].split("\n", 1)[0]
    hint = ' Use plain double quotes (").' if found[:1] in set("'\u2018\u201c\u201d") else ""
    return ConfigError(
        f"not valid JSON at {place}, near {quote(found)}: {error.msg}.{hint}", settle_s=_MALFORMED_S
    )


def quote(value: object) -> str:
    """Returns a user's value for a message: as JSON, on one line, and short."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
