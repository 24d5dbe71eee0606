"""Names, failures, the pool and the commands."""

import json
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from dumps import FORMATS, numbered, tensor, toolkit, write
from harness import ROOT, cli, python

from stepscope import AsyncDumpConverter
from stepscope.dump import data_types, inspection
from stepscope.dump.sources import LARGE_BYTES, DumpFile, map_files

NAME = "Conv2D.Default_net_Conv2D-op1.3.7.1700000000000001"
STEM = "Conv2D.Conv2D-op1.3.7.1700000000000001"
GOOD = tensor(numbered(1, 1, 2, 2, 16), "NC1HWC0", (1, 3, 2, 2))


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def failed_lines(folder):
    return (folder / "convert_failed_file_list.txt").read_text().splitlines()


def test_names_modes_failures_and_a_second_run(tmp_path):
    odd, misfit = tensor(numbered(2, 3), 38), tensor(numbered(1, 1, 16, 16), "FRACTAL_NZ", (40, 2))
    extras = {"buffer": [{"size": 3}], "space": [{"size": 2}], "tail": b"extra"}
    mixed = write(tmp_path / "in/0" / NAME, [odd, GOOD], [GOOD, misfit], **extras)
    (tmp_path / "in/junk.a.1.1.1").write_bytes(b"not a dump at all")
    os.mkfifo(tmp_path / "in/pipe")
    out = tmp_path / "in/out"
    for _ in range(2):
        done = cli("dump", "convert", tmp_path / "in", mixed, tmp_path / "lost", "-o", out)
        assert done.returncode == 1 and "no conversion from FRACTAL_ZN_LSTM" in done.stderr
        others = [str(tmp_path / name) for name in ("in/junk.a.1.1.1", "in/pipe", "lost")]
        assert failed_lines(out) == [f"{mixed},input:0,output:1", *others]
    endings = ("input.0.FRACTAL_ZN_LSTM", "input.1.NCHW", "output.0.NCHW", "output.1.FRACTAL_NZ")
    assert listing(out)[:-1] == [f"{STEM}.{ending}.npy" for ending in endings]
    assert {path.stat().st_mode & 0o777 for path in out.glob("*.npy")} == {0o400}
    assert np.array_equal(np.load(out / f"{STEM}.{endings[3]}.npy"), numbered(1, 1, 16, 16))

    done = cli("dump", "convert", mixed, "-o", out, "--format", "RAW", "--json")
    assert done.returncode == 0 and len(json.loads(done.stdout)["written"]) == 4
    assert not (out / "convert_failed_file_list.txt").exists()


@pytest.mark.parametrize(
    "encoding, row",
    [("utf-8", "{},{}\n"), ("utf-8-sig", '"{}", {} \r\n\r\n'), ("utf-16", "{};{}\r")],
)
def test_no_name_collides_or_leaves_the_folder(tmp_path, encoding, row):
    true_names = [NAME, NAME.replace("net", "other"), NAME.lower(), "../../x.y/../z.1.2.3", "/abs"]
    true_names += [f"Long.{'é' * 300}{n}{'é' * 300}.1.2.3" for n in range(2)]
    for number in range(len(true_names) + 1):
        write(tmp_path / f"in/{number}", [tensor(np.array(number))])
    rows = "".join(row.format(*pair) for pair in enumerate(true_names))
    (tmp_path / "in/mapping.csv").write_bytes(rows.encode(encoding))
    result = AsyncDumpConverter(
        sorted((tmp_path / "in").iterdir()), tmp_path / "out"
    ).convert_files()
    assert [np.load(path) for path in result.written] == list(range(8)) and not result.failed
    assert {Path(path).parent for path in result.written} == {tmp_path / "out"}
    stems = [Path(path).name.partition(".input")[0] for path in result.written]
    assert stems[:2] == [STEM, STEM.replace("op1", "op1~2")] and "~3" in stems[2]


def test_a_link_in_the_way_is_replaced_and_a_folder_is_reported(tmp_path):
    dump, precious = write(tmp_path / NAME, [GOOD, GOOD]), tmp_path / "precious"
    precious.write_text("kept")
    (tmp_path / f"out/{STEM}.input.0.NCHW.npy/x").mkdir(parents=True)
    (tmp_path / f"out/{STEM}.input.1.NCHW.npy").symlink_to(precious)
    result = AsyncDumpConverter([dump], tmp_path / "out").convert_files()
    assert list(result.failed[str(dump)]) == ["input:0"] and precious.read_text() == "kept"
    assert np.load(result.written[0]).shape == (1, 3, 2, 2) and len(listing(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    "lie, cause, files",
    [
        ({"size": 2**60}, "cut short", 0),
        ({"size": 8}, "wrong size", 0),
        ({"shape": [2**30, 2**20]}, "do not hold", 2),
        ({"shape": [0, 2**63]}, "do not hold", 2),
        ({"shape": [1] * 99}, "axes", 0),
        ({"data_type": 13}, "data type 13", 2),
    ],
)
def test_a_lying_header_allocates_nothing(tmp_path, lie, cause, files):
    dump = write(tmp_path / NAME, [tensor(numbered(64), **lie), GOOD])
    tracemalloc.start()
    try:
        result = AsyncDumpConverter([dump], tmp_path / "out").convert_files()
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert cause in str(result.failed) and len(result.written) == files
    assert all(np.load(path).size for path in result.written)


def test_fuzzed_files_fail_alone_and_with_a_reason(tmp_path):
    chance = random.Random(0)
    seed = write(tmp_path / "seed", [GOOD], [tensor(numbered(1, 1, 16, 16), 4, (2, 3, 1, 1))])
    (tmp_path / "in").mkdir()
    for number in range(1000):
        content = bytearray(seed.read_bytes())
        for _ in range(chance.randint(1, 4)):
            content[chance.randrange(80)] = chance.choice([0, 1, 255, chance.randrange(256)])
        (tmp_path / f"in/a{number}").write_bytes(content[: chance.choice([None] * 9 + [number])])

        def shape():
            return chance.choices(
                [0, 1, 2, 16, 17, 2**63], [1, 12, 4, 3, 1, 0.2], k=chance.randrange(7)
            )

        kind, layout = chance.choice([0, *data_types.DATA_TYPES]), chance.choice([*FORMATS, 99])
        changes = {"shape": shape(), "data_type": kind, "sub_format": chance.choice([0, 2, 2**63])}
        stored = np.frombuffer(chance.randbytes(chance.choice([0, 3, 4096, 4096])), np.uint8)
        write(tmp_path / f"in/b{number}", outputs=[tensor(stored, layout, shape(), **changes)])
    result = AsyncDumpConverter(tmp_path / "in", tmp_path / "out", jobs=1).convert_files()
    assert result.files == 2000 and 500 < len(result.failed) < 1900
    assert "Error" not in str(result.failed) and "cannot write" not in str(result.failed)
    assert sum(np.load(path).size for path in result.written)
    inspected = inspection.inspect([tmp_path / "in"], 1, lambda *_: None)
    assert len(inspected.operators) > 1000 and "Error" not in str(inspected.problems)
    json.dumps([vars(t) for op in inspected.operators for t in op.tensors], allow_nan=False)


def test_the_pool_serves_a_script_with_no_main_guard_and_no_torch(tmp_path):
    for number in range(40):
        write(tmp_path / f"in/Op.op{number}.1.1.1", [tensor(numbered(3) + number)])
    code = """
        import sys, stepscope
        result = stepscope.AsyncDumpConverter(["in"], "out", jobs=2).convert_files()
        print(len(result.written), "torch" in sys.modules)
    """
    assert python(code, cwd=tmp_path).stdout == "40 False\n"
    assert list(np.load(tmp_path / "out/Op.op39.1.1.1.input.0.ND.npy")) == [40, 41, 42]


def pid_or_death(source):
    return os._exit(1) if source.name == "fatal" else os.getpid()


@pytest.mark.long
def test_large_files_stay_here_and_a_killed_worker_loses_one_file():
    sizes = {"a": 1, "fatal": 1, "b": 1, "large": LARGE_BYTES, "c": 1}
    sources = [DumpFile(Path(name), name, name, size) for name, size in sizes.items()]
    pids = {source.name: pid for source, pid in map_files(pid_or_death, sources, 2)}
    assert (pids.pop("fatal"), pids.pop("large")) == (None, os.getpid())
    assert (
        sorted(pids) == ["a", "b", "c"] and all(pids.values()) and os.getpid() not in pids.values()
    )


def test_inspect_names_the_first_operator_to_go_non_finite(tmp_path):
    padded = np.full((1, 1, 1, 1, 16), np.nan, np.float16)
    padded[..., :2] = 60000
    good = tensor(padded, "NC1HWC0", (1, 2, 1, 1))
    bad = tensor(np.array([1, 3, np.nan, np.inf, -np.inf], np.float32))
    write(tmp_path / "Relu.early.1.1.900", [good], [good])
    write(tmp_path / "Div.culprit.2.1.1000", [good], [good, bad])
    write(tmp_path / "Add.victim.3.1.1100", [bad], [bad])
    done = cli("dump", "inspect", tmp_path)
    assert done.returncode == 0 and done.stdout.splitlines()[-1] == (
        "First non-finite output: Div.culprit.2.1.1000, output:1, with 1 NaN and 2 Inf. "
        "Its inputs were finite."
    )
    document = json.loads(cli("dump", "inspect", tmp_path, "--json", "--jobs=2").stdout)
    first, _, last = (list(t.values()) for t in document["operators"][1]["tensors"])
    assert first == ["input:0", [1, 2, 1, 1], "float16", "NC1HWC0", None, *[60000] * 3, 0, 0]
    assert last[-5:] == [1, 3, 2, 1, 2] and document["first_non_finite"] == "Div.culprit.2.1.1000"


def test_refusals(tmp_path):
    convert = ("dump", "convert", tmp_path, "-o", tmp_path / "out")
    for done, code, cause in [
        (cli(*convert), 1, "no dump file"),
        (cli(*convert, "--format=NHCW"), 2, "expected one of"),
        (cli(*convert, "--engine=cann", ASCEND_TOOLKIT_PATH=tmp_path), 1, "no msaccucmp.py"),
        (cli(*convert[:-1], __file__), 1, "File exists"),
    ]:
        assert done.returncode == code and cause in done.stderr


@pytest.mark.long
def test_the_vendors_converter_as_the_engine(tmp_path):
    """The real msaccucmp, with a double for the one library that it takes from CANN."""
    dump = write(tmp_path / "in" / NAME, [GOOD, tensor(numbered(2, 3))], [tensor(numbered(4), 38)])
    write(tmp_path / "in/Cut.short.1.1.1", [tensor(numbered(4), size=99)])
    (tmp_path / "libascend_dump_parser.so").touch()
    done = cli(
        *("dump", "convert", dump.parent, "-o", tmp_path / "out", "--engine", "cann"),
        ASCEND_TOOLKIT_PATH=toolkit().parent,
        LD_LIBRARY_PATH=tmp_path,
        PYTHONPATH=f"{ROOT}/tests/doubles/cann:{ROOT}/tests/support",
    )
    assert failed_lines(tmp_path / "out") == [
        f"{dump},output:0",
        str(dump.parent / "Cut.short.1.1.1"),
    ]
    assert done.returncode == 1 and "is invalid" in done.stderr
    native = AsyncDumpConverter([dump], tmp_path / "native").convert_files().written
    assert len(native) == 3
    for path in map(Path, native):
        assert np.array_equal(np.load(path), np.load(tmp_path / "out" / path.name))
