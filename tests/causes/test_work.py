"""How much a step does, and whether a slower one does more."""

import pytest
import torch
from simulated_run import LOOP, in_the_model, stored_run
from torch import nn

from stepscope.analysis import analyse
from stepscope.analysis.diff import Change, rates
from stepscope.analysis.run.changes import WorkChange, throughput
from stepscope.job.watch.work_count import WorkCount
from stepscope.store.job_facts import Work
from stepscope.store.run_log import SampleKind
from stepscope.store.samples import Frame, ThreadState


def counted(losses=(), batches=()):
    count = WorkCount(pytest.fail)
    count.begin(7)
    for began, batch in batches:
        count.drew(batch, began)
    for loss in losses:
        count.goes_back_from((loss,))
    count.end(8)
    return count.latest


def language_model(tokens):
    positions = nn.Embedding(99, 8)(torch.arange(tokens.shape[1])[None])
    return nn.Linear(8, 5)(positions + nn.Embedding(9, 8)(tokens))


@pytest.mark.parametrize(
    ("model", "batch", "samples", "tokens"),
    [
        (nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 2)), torch.ones(6, 8), 6, 0),
        (nn.Linear(8, 3), torch.ones(6, 7, 8), 6, 0),
        (nn.Conv2d(3, 2, 3), torch.ones(5, 3, 8, 8), 5, 0),
        (language_model, torch.ones(4, 11).long(), 4, 44),
    ],
)
def test_with_no_loader_the_graph_shows_the_batch(model, batch, samples, tokens):
    work = counted([model(batch).sum() for _ in range(3)])
    assert (work.samples, work.tokens) == (3 * samples, 3 * tokens)


def test_a_loaders_batch_counts_once_and_runs_none_of_the_jobs_code():
    class Loud(dict):
        values = get = __getitem__ = __iter__ = None

    inner, outer = [torch.ones(2, 5)], Loud(mask=torch.ones(3), input_ids=torch.ones(4, 9).long())
    work = counted(batches=[(2.0, inner), (3.0, inner), (1.0, outer)])
    assert (work.samples, work.tokens, work.nodes) == (4, 36, 0)


@pytest.mark.parametrize(
    ("late", "work", "words"),
    [
        ((32, 0, 900, 9000), "more_calls", "more calls"),
        ((80, 0, 100, 2500), "larger_shapes", "samples a second rose by 24%"),
        ((32, 0, 100, 1000), "same", "the same operators on the same shapes"),
    ],
)
def test_more_calls_larger_shapes_or_the_same_work(tmp_path, late, work, words):
    def fill(period, file, is_late):
        period.work = Work(period.first_step + 5, *(late if is_late else (32, 0, 100, 1000)), 0)

    report = analyse(stored_run(tmp_path, fill, late_us=200_000))
    assert report.run.changes[0].work == work and words in report.findings[0].summary
    assert ("denormal" in report.findings[0].remedy) == (work == "same")
    assert report.throughput.samples_per_s == pytest.approx(5 * late[0], rel=0.02)
    assert ".detach()" not in report.findings[0].remedy


def test_a_batch_goes_by_most_of_its_tensors_and_by_no_property_of_theirs():
    class Loud(torch.Tensor):
        dim = shape = dtype = None

    edges, rows = torch.ones(2, 99).long(), torch.ones(8, 4).as_subclass(Loud)
    work = counted(batches=[(1.0, [edges, rows, torch.ones(8)])])
    assert (work.samples, work.tokens) == (8, 0)


class Graphs:
    """As a batch of torch_geometric's, which is no container that we look into."""


@pytest.mark.parametrize(
    ("collate", "count", "samples"),
    [
        (lambda items: (torch.ones(490, 7), torch.ones(2, 900).long(), torch.ones(490)), 16, 16),
        (lambda items: Graphs(), 16, 16),
        (lambda items: torch.ones(35, len(items)).long(), 16, 16),
        (lambda items: (torch.ones(len(items), 3), torch.ones(len(items))), 5, 5),
    ],
    ids=["nodes", "graphs", "sequence first", "a last batch"],
)
def test_a_loader_tells_its_batch_size(collate, count, samples):
    batches = iter(torch.utils.data.DataLoader(range(count), 16, collate_fn=collate))
    counter = WorkCount(pytest.fail)
    counter.begin(7)
    counter.drew(next(batches), 1.0, batches)
    counter.end(8)
    assert (counter.latest.samples, counter.latest.is_known) == (samples, True)


def test_a_loader_of_single_items_may_give_whole_batches():
    batches, counter = iter(torch.utils.data.DataLoader([torch.ones(32, 64)])), WorkCount(print)
    counter.begin(7)
    counter.drew(next(batches), 1.0, batches)
    counter.end(8)
    assert not counter.latest.is_known


def over_a_graph(nodes):
    hidden = nn.Linear(8, 8)(nodes)
    return nn.Linear(8, 2)(torch.zeros(6, 8).index_add(0, torch.arange(6), hidden))


@pytest.mark.parametrize(
    ("model", "batch", "is_known"),
    [
        (nn.Linear(8, 3), torch.ones(6, 8), True),
        (nn.Conv2d(3, 2, 3), torch.ones(5, 3, 8, 8), True),
        (nn.Linear(8, 3), torch.ones(6, 7, 8), False),
        (language_model, torch.ones(4, 11).long(), False),
        (over_a_graph, torch.ones(6, 8), False),
    ],
)
def test_with_no_loader_a_first_dimension_may_be_no_batch(model, batch, is_known):
    assert counted([model(batch).sum()]).is_known == is_known


@pytest.mark.parametrize("is_known", [True, False])
def test_the_rate_has_the_rollouts_in_it(tmp_path, is_known):
    def fill(period, file, is_late):
        period.work = Work(period.first_step + 5, 32, 0, 100, 1000, 0, is_known=is_known)
        period.long_steps, period.long_us = 10, 10 * 6_200_000

    rate = analyse(stored_run(tmp_path, fill)).throughput
    assert (rate and rate.samples_per_s) == (pytest.approx(160, rel=0.02) if is_known else None)


def works(*samples):
    return [Work(0, count, 0, 100, 10 * count, 0) for count in samples]


@pytest.mark.parametrize(
    ("quick", "slow", "verdict"),
    [
        ((300, 120, 410), (569, 640), None),
        ((32, 32, 7, 32), (64, 64), "larger_shapes"),
        ((100, 130), (170, 200), "larger_shapes"),
        ((300, 120, 410, 280), (869, 640, 700), "larger_shapes"),
    ],
    ids=["chance", "fixed", "drift", "clear"],
)
def test_a_few_counts_of_varying_batches_prove_nothing(quick, slow, verdict):
    assert WorkChange(works(*quick), works(*slow)).verdict == verdict


def test_a_rate_from_varying_batches_has_its_noise():
    step = Change("step", "step", 1000, 1000, 0, 0, 0, False)
    sides = (throughput(works(*sizes), 1000) for sizes in ((600, 150, 560), (90, 500, 380)))
    (rate,) = rates(*sides, step)
    assert 20 < abs(rate.change_pct) < rate.noise_pct


def test_more_time_in_the_model_alone_may_be_work_with_no_gradient(tmp_path):
    def fill(period, file, is_late):
        period.work = Work(period.first_step + 5, 32, 0, 100, 1000, 0)
        if is_late:
            linear = Frame("Linear.forward", "/site-packages/torch/nn/linear.py", 1, "torch.nn")
            stack = (*in_the_model(LOOP, 0), linear)
            period.ordinary_us |= {"forward_us": 40 * 10**6, "backward_us": 20 * 10**6}
            backward = (*period.samples[1][:3], 20 * 10**6)
            model = file.tree.node(stack), SampleKind.ORDINARY_STEP, ThreadState.NATIVE, 40 * 10**6
            period.samples = [model, backward]

    finding = analyse(stored_run(tmp_path, fill, late_us=200_000)).findings[0]
    assert "work with no gradient was added" in finding.summary


def test_the_hooks_on_parameters_are_counted_as_long_as_they_stay():
    layer = nn.Linear(2, 2)
    handles = [layer.weight.register_hook(print) for _ in range(3)]
    layer.bias.register_post_accumulate_grad_hook(print)
    handles[0].remove()
    assert counted([layer(torch.ones(2, 2)).sum()]).parameter_hooks == 3
