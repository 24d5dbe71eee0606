"""Crashes and kills of real processes."""

import os
import signal
from importlib.util import find_spec

import pytest
from harness import cli, long
from rank_harness import forked_ranks, until_ranks

from stepscope.analysis import analyse
from stepscope.procfs.memory import kill_count_files
from stepscope.store.trouble import kills_in

LIGHTNING = """
import os, signal, lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if self.global_step == 9:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

lightning.Trainer(barebones=True).fit(Net(), torch.utils.data.DataLoader(torch.ones(99, 1)))
"""
SPAWNS = """
import torch

def train(rank):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    for step in range(5):
        optimizer.step()
    raise KeyError("label")

if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, start_method="fork")
"""


def test_the_rank_that_failed_first_is_set_apart_from_those_that_lost_it(launch):
    setup = """
        def between_steps():
            assert rank != 1 or step < 40, "the loss is NaN"
    """
    job = launch(command=forked_ranks(3, setup=setup))
    assert [member.wait() for member in job.process.members] == [1, 1, 1]
    crash, *others = analyse(job.control).findings
    assert (crash.kind, crash.ranks, crash.where[0].function) == ("crash", [1], "between_steps")
    assert "AssertionError: the loss is NaN" in crash.summary and "0,2 only lost" in crash.evidence
    assert "crash" not in [finding.kind for finding in others]
    assert {status["health"] for status in job.statuses()} == {"crashed"}


def test_a_rank_that_left_early_is_named_and_not_the_one_that_lost_it(launch):
    setup = """
        def between_steps():
            if rank == 1 and step == 40:
                raise SystemExit(1)
    """
    job = launch(command=forked_ranks(2, setup=setup))
    assert [member.wait() for member in job.process.members] == [1, 1]
    crash = analyse(job.control).findings[0]
    assert crash.ranks == [1] and "Rank 1 left the job after step 40" in crash.summary


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("exit(3)", "crash", "exit code 3"),
        ("raise KeyboardInterrupt", "killed", "by Ctrl-C"),
        ("os._exit(4)", "crash", "exit code 4"),
    ],
)
def test_other_ways_to_end(job, code, kind, words):
    job.do(code, wait=False)
    assert job.wait() != 0
    ending = analyse(job.control).findings[0]
    assert ending.kind == kind and words in ending.summary


def test_a_crash_under_spawn_and_one_before_the_first_step_are_recorded(launch, tmp_path):
    (script := tmp_path / "spawns.py").write_text(SPAWNS)
    assert launch(command=[script]).wait() == 1
    assert str(analyse(tmp_path / "control").findings[0].where[0]) == "train (spawns.py:8)"
    early = launch("open('no such data')", folder=tmp_path / "early")
    assert early.wait() == 1
    assert "FileNotFoundError" in analyse(early.control).findings[0].summary


def test_os_exit_with_0_is_a_good_ending(job):
    job.do("os._exit(0)", wait=False)
    assert job.wait() == 0 and job.status()["health"] == "finished"


def test_a_sigterm_is_told_as_one(job):
    """The monitor gets it too, as from a scheduler, so that any kernel will do."""
    for pid in (job.status()["monitor"], job.process.pid):
        os.kill(pid, signal.SIGTERM)
    job.wait()
    assert "was killed by SIGTERM" in analyse(job.control).findings[0].summary


def test_a_sigterm_that_lightning_handles_is_told_as_one(launch):
    assert (job := launch(command=["-c", LIGHTNING])).wait() == 0
    assert "was killed by SIGTERM" in analyse(job.control).findings[0].summary


@pytest.mark.parametrize("ending", ["torch.load('no-such-data')", "sys.exit(2)", "pass"])
def test_only_a_crash_before_any_model_leaves_a_record(launch, tmp_path, ending):
    (script := tmp_path / "loads.py").write_text(f"import sys, torch\n{ending}")
    (job := launch(command=[script], cold="load" in ending)).wait()
    if "load" in ending:
        crash = analyse(job.control).findings[0]
        assert "FileNotFoundError" in crash.summary and "loads.py:2" in crash.summary
    assert job.control.exists() == ("load" in ending) and "stepscope: " not in job.output


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("hydra"), reason="needs hydra-core")
def test_a_crash_that_hydra_catches_before_any_model_leaves_a_record(launch, tmp_path):
    main = "lambda config: torch.load('no-such-data')"
    (script := tmp_path / "loads.py").write_text(
        f"import hydra, torch\nhydra.main(version_base=None)({main})()"
    )
    assert (job := launch(command=[script], cold=True)).wait() == 1
    assert "FileNotFoundError" in analyse(job.control).findings[0].summary


def test_the_jobs_hook_and_exit_code_stay(launch):
    job = launch("sys.excepthook = lambda *_: print('own hook')").started()
    job.do("1 / 0", wait=False)
    assert (job.wait(), job.output) == (1, "own hook\n")
    assert "ZeroDivisionError" in analyse(job.control).findings[0].summary


@pytest.mark.parametrize(
    ("ends", "words"),
    [long("os.kill(os.getpid(), 9)", "was killed"), ("ctypes.string_at(0)", "Segmentation fault")],
)
def test_a_killed_rank_is_named_with_its_last_stack(launch, ends, words):
    setup = f"""
        import ctypes
        def decode():
            time.sleep(2.6)
            {ends}
        def between_steps():
            if rank == 1 and step == 120:
                decode()
    """
    job = until_ranks(launch(command=forked_ranks(2, setup=setup)), 2)
    assert [member.wait() != 0 for member in job.process.members] == [True, True]
    killed = analyse(job.control).findings[0]
    assert (killed.kind, killed.ranks, killed.where[0].function) == ("killed", [1], "decode")
    assert words in killed.summary and "Host memory went" in killed.evidence
    assert "Crashed: rank 0; killed: rank 1" in cli("top", job.control, "--once").stdout


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job", "job/memory.events"), ("4:memory:/x", "memory/memory.oom_control")],
)
def test_the_control_groups_kills_are_counted(tmp_path, membership, file):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(membership)
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("oom_kill_disable 0\noom 5\noom_kill 2\n")
    assert [n for n in map(kills_in, kill_count_files(tmp_path, tmp_path)) if n] == [2]


FETCHES = """
import sys, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 99

    def __getitem__(self, index):
        return torch.ones(1 + (index == 42)) if "collate" in sys.argv else [0.0][index // 42]

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
try:
    next(iter(torch.utils.data.DataLoader(Rows(), sampler=[77], num_workers=1)))
except IndexError:
    pass
rows = torch.utils.data.Subset(Rows(), range(99))
for _ in torch.utils.data.DataLoader(rows, 4, num_workers=int(sys.argv[1])):
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("arguments", "fetch", "function"),
    [
        (["0"], ("Rows", ["42"], False), "Rows.__getitem__"),
        (["2"], ("Rows", ["42"], False), "__getitem__"),
        (["2", "collate"], ("Subset", ["40", "41", "42", "43"], True), "<module>"),
    ],
)
def test_a_crash_in_a_loader_names_the_item(launch, tmp_path, arguments, fetch, function):
    (script := tmp_path / "fetches.py").write_text(FETCHES)
    job = launch(command=[script, *arguments])
    assert job.wait() == 1
    assert tuple(job.statuses()[0]["crash"]["fetch"].values()) == fetch
    crash = analyse(job.control).findings[0]
    assert ("items 40 and 42 of" in crash.summary) == ("collate" in arguments)
    assert crash.where[0].function == function and 17 in [each.line for each in crash.where]
