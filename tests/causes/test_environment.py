"""What a run stores of its environment, and what `diff` and the report make of it."""

import json
import subprocess

import pytest
import traces
from harness import TRAIN, cli
from simulated_run import stored_run

from stepscope.analysis import analyse, compare, run_diff
from stepscope.job.sampling.settings import variables
from stepscope.procfs import resources
from stepscope.util.redaction import HIDDEN

LOADER = """
last_step, pause = 150, 0.02
rows = iter(torch.utils.data.DataLoader(torch.ones(10**5, 16).long(), batch_size={}))
def between_steps(): next(rows)
"""


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("NCCL_IB_HCA", "mlx5_0:1,mlx5_1:1", "mlx5_0:1,mlx5_1:1"),
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128", "max_split_size_mb:128"),
        ("TOKENIZERS_PARALLELISM", "false", "false"),
        ("LD_PRELOAD", "/home/someone/lib/libjemalloc.so.2", "libjemalloc.so.2"),
        ("TORCHINDUCTOR_REDIS_URL", "redis://me:p@ss/w0rd@cache:6379", "redis://cache:6379"),
        ("TORCH_STORE", "me:hunter2@db", "db"),
        ("TORCH_HUB_TOKEN", "short", HIDDEN),
        ("NCCL_EXTRA", "hf_abcdefghijklmnop", HIDDEN),
        ("NCCL_EXTRA", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", HIDDEN),
        ("NCCL_EXTRA", "https://store/x?access_token=abc", HIDDEN),
        ("TRITON_REMOTE", '{"password": "abc"}', HIDDEN),
        ("TORCH_ARGS", "--password abc", HIDDEN),
        ("TORCH_HUB_HEADERS", "Authorization: Basic YTpi", HIDDEN),
        ("TORCH_DSN", "Server=x;Uid=a;Pwd=abc", HIDDEN),
        ("NCCL_PASS", "abc", HIDDEN),
        ("NCCL_PWD2", "abc", HIDDEN),
        ("NCCL_EXTRA", "https://store/x?sigv4=abc", HIDDEN),
        ("ASCEND_SK", "abc", HIDDEN),
        ("TASK_QUEUE_ENABLE", "2", "2"),
        ("WANDB_API_KEY", "abc", None),
        ("DATABASE_URL", "postgres://db", None),
        ("CUDA_VISIBLE_DEVICES", "3", None),
    ],
)
def test_no_secret_is_kept(name, value, kept):
    assert variables({name: value}).get(name) == kept


@pytest.mark.thorough
def test_diff_tells_what_differs_and_what_a_larger_batch_gains(launch, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    (script := tmp_path / "train.py").write_text(TRAIN.read_text())
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "One", "--allow-empty"], check=True)
    jobs = [
        launch(command=[script, LOADER.format(size)], folder=tmp_path / str(size), **environ)
        for size, environ in ((8, {"NCCL_X": "a://b:secret@c"}), (32, {"OMP_NUM_THREADS": 7}))
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    report = analyse(jobs[0].control)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)
    assert report.environment["commit"] == head[:12]
    # The report's throughput is of the last pace alone, and the machine's load can change that.
    counted = run_diff.side(jobs[0].control, None, None).work
    assert {(work.samples, work.tokens) for work in counted} == {(8, 128)}
    assert not any(b"secret" in f.read_bytes() for f in jobs[0].control.glob("*/*.json*"))
    diff = json.loads(cli("diff", *(job.control for job in jobs), "--json").stdout)
    changed = {each["name"]: each["after"] for each in diff["environment"]}
    assert changed == {"NCCL_X": None, "OMP_NUM_THREADS": "7"}
    assert {"name": "samples", "before": "8", "after": "32"} in diff["work"]
    text = cli("diff", *(job.control for job in jobs)).stdout
    assert "tokens a second rose by" in text.splitlines()[0] and "OMP_NUM_THREADS" in text


def test_diff_of_captures_tells_shapes_operators_and_switches(job):
    job.do("wide = torch.ones(4, 8)\nbetween_steps = lambda: wide @ wide.T")
    before = job.capture(active=2, record_shapes=True).parent
    job.do("""
        torch.backends.mkldnn.enabled, wide = False, torch.ones(600, 8)
        between_steps = lambda: (wide @ wide.T).cos()
    """)
    after = job.capture(active=2, record_shapes=True).parent
    diff = json.loads(cli("diff", before, after, "--json").stdout)
    assert [each["name"] for each in diff["environment"]] == ["torch.backends.mkldnn.enabled"]
    work = {each["name"]: (each["before"], each["after"]) for each in diff["work"]}
    assert work["aten::cos, calls"] == ("0", "1") and "600" in work["aten::mm, shapes"][1]


def products(path, us_by_rows):
    events, now = [], 1000
    for rows, us in us_by_rows.items():
        events.append(traces.event("cpu_op", "aten::mm", now, us, **{"Input Dims": [[rows, 8]]}))
        now += us
    return analyse(traces.write(path, [traces.step(0, 1000, now - 1000), *events]))


@pytest.mark.parametrize(
    ("after", "differ"),
    [
        ({1: 20, 2: 30, 3: 40, 4: 50, 600: 300}, [("[[5,8]]", "[[600,8]]")]),
        # In the others, small calls have lost their core.
        ({1: 9000, 2: 30, 3: 40, 4: 50, 600: 300}, [("[[5,8]]", "[[600,8]]")]),
        ({1: 9000, 2: 9000, 3: 9000, 4: 50, 600: 300}, [("[[5,8]]", "[[600,8]]")]),
        ({1: 9000, 2: 9000, 3: 9000, 4: 50, 5: 60}, []),
    ],
)
def test_which_shapes_differ_does_not_depend_on_their_times(tmp_path, after, differ):
    before = products(tmp_path / "a.json", {1: 20, 2: 30, 3: 40, 4: 50, 5: 60})
    work = compare(before, products(tmp_path / "b.json", after)).work
    assert [(each.before, each.after) for each in work] == differ


def test_a_rank_that_differs_is_named_among_many(tmp_path):
    def settings(rank):
        return {"environment": {"torch": "2.13"} | ({} if rank == 9 else {"NCCL_ALGO": "Ring"})}

    report = analyse(stored_run(tmp_path, lambda *_: None, ranks=12, settings=settings))
    assert "Rank 9 differs from its peers: NCCL_ALGO is not set, against Ring." in report.notes


@pytest.mark.parametrize(
    "changed",
    [{"debug_modes": ["CUDA_LAUNCH_BLOCKING=1"]}, {"environment": {"NCCL_DEBUG": "TRACE"}}],
)
def test_a_setting_that_is_not_seen_to_cost_is_a_note(tmp_path, changed):
    report = analyse(
        stored_run(tmp_path, lambda *_: None, device="CUDA", settings=lambda _: changed)
    )
    assert report.findings == [] and any("The job runs with" in note for note in report.notes)


def test_launch_blocking_costs_the_time_for_which_the_host_works(tmp_path):
    def half_in_python(period, *_):
        (node, kind, state, us), backward = period.samples
        period.samples = [(node, kind, 1, us // 2), (node, kind, state, us // 2), backward]

    changed = {"debug_modes": ["CUDA_LAUNCH_BLOCKING=1"]}
    run = stored_run(tmp_path, half_in_python, device="CUDA", busy=0, settings=lambda _: changed)
    finding = analyse(run).findings[0]
    assert (finding.kind, finding.saving_us) == ("debug_mode", pytest.approx(1e5 / 6, rel=0.05))


def test_the_nodes_traffic(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.PROCFS_PATH", str(tmp_path))
    (tmp_path / "net").mkdir()
    (tmp_path / "net/dev").write_text(
        f"Inter-|\n face |\n    lo: 1{' 0' * 7} 999{' 0' * 7}\n  eth0:5{' 0' * 7} 70{' 0' * 7}\n"
    )
    (counters := tmp_path / "mlx5_0/ports/1/counters").mkdir(parents=True)
    (counters / "port_xmit_data").write_text("25\n")
    found = resources.traffic(tmp_path)
    assert found == {"socket_bytes": 70, "infiniband_bytes": 100}
