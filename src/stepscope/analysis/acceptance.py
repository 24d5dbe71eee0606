"""Sets apart the findings that the job's config accepts."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from stepscope.analysis.model.finding import Finding
from stepscope.config import text
from stepscope.errors import ConfigError
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_snapshot
from stepscope.util.wording import did_you_mean

Entry = dict[str, Any]
_LINE = re.compile(r":\d+\b")


def entries_in(control: ControlFolder, notes: list[str]) -> list[Entry]:
    """Reads the `accept` entries of the job's config.

    They hold even while another key of the file is invalid.
    """
    try:
        content = read_snapshot(control.config, text.MAX_BYTES + 1).content
    except OSError:
        return []
    if b"accept" not in content.replace(b"\0", b""):
        return []
    # To load pydantic takes as long as a small report does.
    from stepscope.config import loader

    try:
        return loader.from_data({"accept": text.parse(content).get("accept")}).accept
    except ConfigError as error:
        notes.append(f"No finding is accepted, since the config is refused: {error}")
        return []


def unknown_kinds(entries: Iterable[Entry], kinds: Iterable[str]) -> list[str]:
    known = sorted(kinds)
    return [
        f'"accept" has the kind "{kind}", which no finding has.{did_you_mean(kind, known)}'
        for kind in dict.fromkeys(entry["kind"].lower() for entry in entries)
        if kind not in known
    ]


def near_misses(standing: Sequence[Finding], entries: Iterable[Entry]) -> list[str]:
    """Names the places that seem to be mistyped."""
    said = []
    for entry in (each for each in entries if each["place"]):
        places = [f.where[0] for f in standing if f.where and f.kind == entry["kind"].lower()]
        names = [name for place in places for name in (place.function, place.file)]
        if hint := did_you_mean(entry["place"], names):
            place = entry["place"]
            said.append(f'"accept" has the place "{place}", and a finding has one like it.{hint}')
    return said


def split(
    findings: Sequence[Finding], entries: Sequence[Entry]
) -> tuple[list[Finding], list[Finding]]:
    """Gives those that stand, and those that are accepted."""
    standing, accepted = [], []
    for finding in findings:
        if (entry := next((e for e in entries if _covers(e, finding)), None)) is None:
            standing.append(finding)
        else:
            accepted.append(replace(finding, accepted_because=entry["why"] or ""))
    return standing, accepted


def _covers(entry: Entry, finding: Finding) -> bool:
    # Line numbers count for nothing, since every edit moves them.
    if entry["kind"].lower() != finding.kind:
        return False
    if (wanted := entry["place"]) is None:
        return True
    wanted = _LINE.sub("", wanted)
    for place in finding.where[:1]:
        functions = place.function, place.function.rpartition(".")[2]
        if wanted in (*functions, f"{place.function} ({place.file})"):
            return True
        if f"/{place.file}".endswith(f"/{wanted}") or wanted.endswith(f"/{place.file}"):
            return True
    if rank := re.fullmatch(r"rank\s*(\d+)", wanted, re.IGNORECASE):
        return finding.ranks == [int(rank[1])]
    as_a_word = rf"(?<![\w.]){re.escape(wanted)}(?!\w)"
    return not finding.where and re.search(as_a_word, finding.summary) is not None
