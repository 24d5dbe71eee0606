"""The docs list the whole public surface, and their links lead somewhere."""

import argparse
import re
import shlex
from importlib import import_module

import guides
import pytest
from harness import ROOT

import stepscope
from stepscope.analysis.report import kinds
from stepscope.cli import _COMMANDS
from stepscope.config.loader import schema

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TEXT = "".join(page.read_text() for page in PAGES)


def test_every_config_key_and_variable_is_listed():
    sections = [schema(), *schema()["$defs"].values()]
    keys = [key for section in sections for key in section["properties"]]
    assert [key for key in keys if not re.search(rf"[`.]{re.escape(key)}`", TEXT)] == []
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    variables = set(re.findall(r'"(STEPSCOPE_[A-Z_]+)"', source))
    assert variables and variables <= set(re.findall(r"STEPSCOPE_[A-Z_]+", TEXT))


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_flag_is_listed(command):
    parser = argparse.ArgumentParser()
    import_module(f"stepscope.cli.{command}").add_arguments(parser)
    flags = set(re.findall(r"--[a-z-]+", parser.format_usage())) - {"--json"}
    row = re.search(rf"^\| `{command}[ `].*", (ROOT / "docs/reference.md").read_text(), re.M)
    assert row and flags <= set(re.findall(r"--[a-z-]+", row[0]))


def test_every_python_name_loads_and_is_listed():
    for name in stepscope._HOMES:
        assert callable(getattr(stepscope, name))
        assert re.search(rf"from stepscope import [\w, ]*\b{name}\b", TEXT), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_kind_of_finding_is_listed():
    assert {kind for kind in kinds() if f"`{kind}`" not in TEXT} == set()


def test_the_files_that_the_docs_name_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", TEXT))
    homes = (ROOT, ROOT / "src/stepscope")
    assert named and [n for n in named if not any((home / n).exists() for home in homes)] == []


def shape_of(line):
    """Its first words, up to any figure, which differs from run to run."""
    return re.split(r"\d", " ".join(line.split()[:4]))[0].strip()


def with_its_mark(page):
    # Where the job waits long for a core, `diff` gives no verdict.
    needs_the_cores = any("diff control" in command for command, _ in guides.commands_in(page))
    mark = pytest.mark.slow if needs_the_cores else pytest.mark.long
    return pytest.param(page, marks=mark, id=page.name)


@pytest.mark.parametrize("page", [*map(with_its_mark, filter(guides.commands_in, PAGES))])
def test_a_guides_commands_print_what_it_shows(page, tmp_path):
    outputs = guides.run(page, tmp_path)
    for (command, shown), output in zip(guides.commands_in(page), outputs, strict=True):
        printed = [" ".join(line.split()) for line in output.splitlines()]
        for first in [line for line in shown.splitlines() if " " in line][:1]:  # Not a path.
            assert any(line.startswith(shape_of(first)) for line in printed), (command, output)
        for place in re.findall(r"[\w.]+ \(\w+\.py:\d+\)", shown)[:1]:
            assert place in output, command


def test_every_command_in_the_docs_parses():
    blocks = "".join(re.findall(r"^```(?:sh|console)\n(.*?)^```", TEXT, re.M | re.S))
    calls = re.findall(r"^(?:\$ )?stepscope (.*?)(?: > .*)?$", blocks.replace("$!", "1"), re.M)
    for command, *words in (shlex.split(call, comments=True) for call in calls):
        parser = argparse.ArgumentParser()
        import_module(f"stepscope.cli.{command}").add_arguments(parser)
        for action in parser._actions:  # Or a URL would be fetched.
            action.type = None
        parser.parse_args(words)
    assert len(calls) > 30


def test_no_text_leaves_a_plural_open():
    source = "".join(path.read_text() for path in ROOT.glob("src/stepscope/**/*.py"))
    assert re.findall(r"[}\d] [a-z ]+\(e?s\)", source + TEXT) == []
