"""From a file or plain data to a valid config, or to an error that says what to fix."""

import json
import os
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from stepscope.config import text
from stepscope.config.model import SWITCHES, Config
from stepscope.config.schema import ConfigSchema
from stepscope.config.text import quote
from stepscope.errors import ConfigError, describe
from stepscope.store.files import read_snapshot
from stepscope.util.wording import did_you_mean

_MOST_ERRORS = 5
# What people call a key, where the nearest spelling would be another key.
_OTHER_NAMES = {
    **dict.fromkeys(("steps", "num_steps", "n_steps", "active_steps", "iterations"), "active"),
    **dict.fromkeys(("wait", "skip_first", "start", "step"), "start_step"),
    **dict.fromkeys(("output", "output_dir", "out_dir", "save_path", "log_dir"), "prof_dir"),
    **dict.fromkeys(("duration", "duration_s"), "seconds"),
    **dict.fromkeys(("rank", "ranks"), "rank_list"),
    "light": "detail",
    "memory": "profile_memory",
}
_EXPECTED = {
    "dict_type": "a JSON object",
    "finite_number": "a finite number",
    "float_parsing": "a number",
    "float_type": "a number",
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "less_than_equal": "at most {le}",
    "model_type": "a JSON object",
    "string_type": "text in quotes",
    "tuple_type": "a list",
}


def load(path: str | os.PathLike[str]) -> Config:
    try:
        return from_bytes(read_snapshot(path, text.MAX_BYTES).content)
    except (ConfigError, OSError) as error:
        prefix = "" if isinstance(error, OSError) else f"{os.path.basename(path)}: "
        raise ConfigError(prefix + describe(error)) from None


def from_bytes(raw: bytes) -> Config:
    return from_data(text.parse(raw))


def from_data(data: dict[str, Any]) -> Config:
    try:
        valid = ConfigSchema.model_validate(data)
    except ValidationError as failure:
        problems = [_explain(error) for error in failure.errors()[:_MOST_ERRORS]]
        if (more := failure.error_count() - len(problems)) > 0:
            problems.append(f"And {more} more.")
        raise ConfigError(" ".join(problems)) from None
    return Config(
        **valid.model_dump(mode="json", exclude={"json_schema", "version"}),
        given=valid.model_dump(mode="json", exclude_unset=True, by_alias=True),
        changed=valid.model_dump(mode="json", exclude_defaults=True, exclude={"json_schema"}),
    )


def _explain(error: ErrorDetails) -> str:
    names = [part for part in error["loc"] if isinstance(part, str)]
    key = quote(".".join(names))
    if error["type"] == "extra_forbidden":
        return f"unknown key {key} (set to {quote(error['input'])}).{_right_key(names)}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] in _EXPECTED:
        reason = f"expected {_EXPECTED[error['type']].format(**error.get('ctx', {}))}."
    else:
        reason = error["msg"].removeprefix("Value error, ")
    return f"{key} is {quote(error['input'])}: {reason}" if names else reason


def _right_key(names: list[str]) -> str:
    *parents, name = names
    places = _keys_by_section(ConfigSchema)
    for section, keys in places.items():
        if name in keys:
            return f' It belongs inside "{section}".' if section else " It belongs at the top."
    here = places[".".join(parents)]
    meant = _OTHER_NAMES.get(name.strip().lower(), name) if not parents else name
    return did_you_mean(meant, here) or f" The keys here are: {', '.join(here)}."


def _keys_by_section(model: type[BaseModel], section: str = "") -> dict[str, list[str]]:
    places = {section: [field.alias or name for name, field in model.model_fields.items()]}
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if BaseModel in getattr(kind, "__mro__", ()):
                places |= _keys_by_section(kind, name)  # type: ignore[arg-type]
    return places


# The file we leave in an empty control folder, and the schema for editors.


_SHOWN = (
    "version",
    "start_step",
    "warmup",
    "active",
    "prof_dir",
    "detail",
    *SWITCHES,
    "cprofile",
    "gzip",
    "analyse",
    "async_mode",
    "is_rank",
    "rank_list",
    "metadata",
    "watch",
    "hang_s",
    "triggers",
    "experimental_config",
)


def template(*, on_ascend: bool = False) -> bytes:
    """Renders the template as plain JSON, so that any script can load it, edit it and save it."""
    defaults = ConfigSchema.model_validate({}).model_dump(mode="json")
    if not on_ascend:
        defaults["experimental_config"] = {}
    return (json.dumps({key: defaults[key] for key in _SHOWN}, indent=2) + "\n").encode()


def is_a_template(content: bytes) -> bool:
    return content in (template(), template(on_ascend=True))


def schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | ConfigSchema.model_json_schema() | {"title": "stepscope profiler_config.json"}
