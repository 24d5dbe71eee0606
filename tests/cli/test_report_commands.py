import csv
import json

import pytest
import traces
from harness import cli, load_trace, long, python, shared_data

from stepscope.analysis import analyse, compare


def test_json_has_the_promised_keys_and_needs_no_torch(tmp_path):
    code = f"""
        import sys
        sys.modules["torch"] = None
        from stepscope.cli import main
        sys.exit(main(["report", {str(shared_data("kineto/two-ranks"))!r}, "--json"]))
    """
    report = json.loads(python(code).stdout)
    assert report["version"] == 1 and [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert {"span_us", "compute_us", "idle_us", "comm_overlap_pct"} <= {
        *report["ranks"][0]["device"]
    }
    assert {"kind", "summary", "remedy"} <= {*report["findings"][0]}


@pytest.mark.long
def test_a_pool_gives_the_same_report():
    folder = shared_data("kineto")
    one, two = (cli("report", folder, "--json", "--jobs", jobs).stdout for jobs in (1, 2))
    assert len(json.loads(one)["ranks"]) == 10 and one == two


def test_names_stay_text_in_the_terminal_and_in_tables(tmp_path):
    import pyarrow.parquet

    name = "=cmd|'/c calc'!A1\x1b[2J\n"
    trace = traces.steady(tmp_path / "trace.json", [1000, 1000], name)
    done = cli("report", trace, "--full", "--csv", tmp_path / "out", "--parquet", tmp_path / "out")
    assert "=cmd|" in done.stdout and "\x1b" not in done.stdout
    with open(tmp_path / "out/operators.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["name"].startswith("'=cmd") and row["self_us"] == "1800.0"
    assert pyarrow.parquet.read_table(tmp_path / "out/operators.parquet")["name"][0].as_py() == name
    assert pyarrow.parquet.read_table(tmp_path / "out/steps.parquet").num_rows == 2


def test_what_is_no_trace_gets_a_cause(tmp_path):
    for path, cause in [(tmp_path, "holds no Kineto trace"), (tmp_path / "typo", "No such file")]:
        done = cli("report", path)
        assert done.returncode == 1 and cause in done.stderr


def test_of_several_captures_the_newest_is_reported(tmp_path):
    for number, length in enumerate([1000, 2000]):
        folder = tmp_path / f"20260101-000000-abc-step00000{number}"
        traces.steady(folder / "rank0.pt.trace.json", [length])
    report = analyse(tmp_path)
    assert report.step_us == 2000 and "newest of 2" in report.notes[0]


@pytest.mark.parametrize(
    ("after", "code", "verdict"),
    [
        ([1100, 1110, 1090, 1100], 1, "10.0% slower"),
        ([1040, 1050, 1030, 1040], 0, "4.0% slower"),
        ([900, 910, 890, 900], 0, "10.0% faster"),
        ([700, 1500, 800, 1400], 0, "not changed beyond its noise"),
    ],
)
def test_diff_tells_change_from_noise(tmp_path, after, code, verdict):
    before = traces.steady(tmp_path / "a.json", [1000, 1010, 990, 1000])
    done = cli("diff", before, traces.steady(tmp_path / "b.json", after), "--fail-above", "5%")
    assert done.returncode == code and verdict in done.stdout
    assert ("aten::mm" in done.stdout) == ("noise" not in verdict)


def test_an_evaluation_hides_no_slowdown_and_wide_noise_is_inconclusive(tmp_path):
    def diff(before, after, *flags):
        paths = (traces.steady(tmp_path / f"{n}.json", s) for n, s in enumerate((before, after)))
        return cli("diff", *paths, "--fail-above", "5%", *flags)

    assert diff([1000, 1010, 9000, 990], [2000, 2010, 1990, 2000]).returncode == 1
    noisy = [1000, 1500, 800], [1500, 1100, 1400]
    assert diff(*noisy).returncode == 0 and "inconclusive" in diff(*noisy).stderr
    assert diff(*noisy, "--strict").returncode == 1


def test_diff_of_real_traces():
    control, test = (analyse(shared_data(f"kineto/diff-{name}")) for name in ("control", "test"))
    diff = compare(control, test)
    assert diff.slower_than(5) and {"phase", "device", "kernel"} <= {c.kind for c in diff.changes}
    assert compare(control, control).changes == []


@pytest.mark.parametrize(("name", "step"), [("mi300-resnet", 16), long("nanoseconds", 103)])
@pytest.mark.thorough
def test_cut_keeps_one_step_and_the_kernels_that_it_launched(tmp_path, name, step):
    (source,) = shared_data(f"kineto/{name}").glob("*.gz")
    target = tmp_path / cli("cut", source, "--step", step, cwd=tmp_path).stdout.strip()
    whole, part = analyse(source).ranks[0], analyse(target).ranks[0]
    index = [s.step for s in whole.steps].index(step)
    length_us = pytest.approx(whole.steps[index].duration_us, rel=0.01)
    assert [(s.step, s.duration_us) for s in part.steps] == [(step, length_us)]
    for ours, theirs in ((part.kernels, whole.kernels), (part.operators, whole.operators)):
        expected = next(o for o in theirs if o.name == ours[0].name).self_by_step_us[index]
        assert ours[0].self_us == pytest.approx(expected, rel=0.001)
    assert len(load_trace(target)["traceEvents"]) < len(load_trace(source)["traceEvents"]) / 2
    assert "exists" in cli("cut", source, "--step", step, cwd=tmp_path).stderr
    assert "it has steps 1" in cli("cut", source, "--step", 0, cwd=tmp_path).stderr
