"""A report as one screen, as a brief in Markdown, as JSON, and in a notebook."""

import html
import json
import re
import shlex
import time

import jsonschema
import pytest
from harness import ROOT, cli, long, shared_data, write_config
from jupyter_client.manager import start_new_kernel
from markdown_it import MarkdownIt
from recordings import NAMES, recording, report_on, unpack
from stored_roles import status, store

from stepscope.analysis import analyse
from stepscope.analysis.report import json_schema
from stepscope.report.summary import brief
from stepscope.store.files import encode_document
from stepscope.store.samples import Frame
from stepscope.store.trouble import Crash

SOME = ("night", "hang", "leak", "dataset", "ranks-data-attach", "device-metric")
ALL = [name if name in SOME else long(name) for name in NAMES]


@pytest.mark.parametrize("name", ALL)
def test_the_default_fits_one_screen_and_has_the_answer(name):
    report = report_on(name)
    text = brief(report)
    assert len(text.splitlines()) <= 30
    assert all(finding.summary in text for finding in report.findings[:5])
    assert not re.search(r"stepscope \w+ DIR", text) or report.control is None


def test_its_last_line_is_the_command_for_the_rest():
    short = cli("report", shared_data("ascend-results/text-level1")).stdout
    command = shlex.split(short.splitlines()[-1].partition(": stepscope ")[2])
    full = cli(*command).stdout
    assert "hcom_allReduce" in full and "hcom_allReduce" not in short
    assert full.splitlines()[:8] == short.splitlines()[:8]


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs/report.schema.json").read_text()) == json.loads(
        json.dumps(json_schema())
    )


@pytest.mark.parametrize("name", [*ALL, "ascend-results/text-level1", long("traces/eight-h100")])
def test_the_json_has_just_what_its_schema_says(name):
    schema = json_schema()
    for each in schema["$defs"].values():
        each |= {"additionalProperties": False} if "properties" in each else {}
    report = analyse(shared_data(name)) if "/" in name else report_on(name)
    jsonschema.validate(json.loads(encode_document(report.to_dict())), schema)


def test_a_brief_has_the_source_and_keeps_the_users_text_as_text(tmp_path):
    line = "    raise KeyError('``` <b>')"
    (script := tmp_path / "train.py").write_text(f"def __load__():\n{line}\n")
    said = "<img src=x> **a** [b](http://c) @team #12 | `d`"
    crash = Crash(time.time(), "KeyError", said, [Frame("__load__", str(script), 2, "__main__")])
    control = store(tmp_path / "control", status(2, "train", steps=9, state="exited", crash=crash))
    rendered = MarkdownIt("js-default").render(cli("report", control, "--markdown").stdout)
    assert set(re.findall(r"<(\w+)", rendered)) == {
        "h1",
        "h2",
        "ul",
        "li",
        "strong",
        "p",
        "pre",
        "code",
    }
    text = html.unescape(rendered)
    assert f">    2  {line}\n" in text and "in __load__ (train.py:2)" in text
    assert "@team" not in text and "#12" not in text and said in text.replace("\u2060", "")


def test_a_notebook_shows_the_page(browser, tmp_path):
    manager, client = start_new_kernel()
    shown = []
    try:
        code = f"from stepscope.analysis import analyse; analyse({str(recording('dataset'))!r})"
        client.execute_interactive(code, output_hook=shown.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    [data] = [each["content"]["data"] for each in shown if each["msg_type"] == "execute_result"]
    summary = report_on("dataset").findings[0].summary
    assert data["text/plain"].startswith(summary) and len(data["text/plain"]) < 200
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{data['text/html']}")
    page = browser(tmp_path / "cell.html")
    page.switch_to.frame(0)
    page.find_element("link text", "Show the evidence").click()
    assert page.find_element("css selector", ".proof").text.startswith(summary)
    page.switch_to.default_content()


@pytest.mark.parametrize(
    ("entry", "is_accepted"),
    [
        ({"kind": "slowdown"}, True),
        ({"kind": "slowdown", "place": "Shards.__getitem__", "why": "cold storage"}, True),
        ({"kind": "Slowdown", "place": " Shards.__getitem__ (night.py:999) "}, True),
        ({"kind": "slowdown", "place": "night.py"}, True),
        ({"kind": "slowdown", "place": "ight.py"}, False),
        ({"kind": "slowdown", "place": "store_weights"}, False),
        ({"kind": "data_loading", "place": "Shards.__getitem__"}, False),
    ],
)
def test_an_accepted_finding_is_listed_and_does_not_lead(tmp_path, entry, is_accepted):
    write_config(control := unpack("night", tmp_path), {"accept": [entry]})
    report = analyse(control)
    assert (report.findings[0].kind != "slowdown") == is_accepted
    assert [f.accepted_because for f in report.accepted] == [entry.get("why", "")] * is_accepted
    assert ("Accepted: Steps went" in brief(report)) == is_accepted


def test_a_kind_that_is_mistyped_is_named(tmp_path):
    write_config(control := unpack("night", tmp_path), {"accept": {"kind": "slowdwn"}})
    done = cli("check", control)
    assert done.returncode == 1 and "slowdown" in done.stderr
    assert any("slowdwn" in note for note in analyse(control).notes)


def test_a_place_that_is_mistyped_is_named(tmp_path):
    entry = {"kind": "slowdown", "place": "Shard.__getitem__"}
    write_config(control := unpack("night", tmp_path), {"accept": [entry]})
    assert any('"Shards.__getitem__"?' in note for note in analyse(control).notes)


def test_an_accepted_ending_needs_no_attention(tmp_path):
    control = unpack("hang", tmp_path)
    assert cli("jobs", control, "--check").returncode == 1
    write_config(control, {"accept": [{"kind": "hang"}]})
    assert cli("jobs", control, "--check").returncode == 0
