"""The triggers on seeded synthetic series. benchmarks/triggers.py has more, and real jobs."""

import math
import random

import pytest

from stepscope.analysis.metrics.stragglers import from_medians
from stepscope.config.loader import from_data
from stepscope.monitor.watch.triggers import Alarms


def healthy(generator, count, noise):
    """With a warm-up, evaluations, checkpoints and stray spikes."""
    for step in range(count):
        pause = 30 * (step < 3) + 50 * (step % 100 == 99) + 200 * (step % 1000 == 0)
        spike = 3 * (generator.random() < 0.01)
        yield 10_000 * (generator.lognormvariate(0, noise) + pause + spike)


def restless(generator, count, swing):
    """As `healthy`, on a machine whose speed wanders, with a memory of about 50 steps."""
    level = 0
    for wall in healthy(generator, count, 0.05):
        level = 0.98 * level + generator.gauss(0, swing * math.sqrt(1 - 0.98**2))
        yield wall * math.exp(level)


def alarms_in(series, **triggers):
    alarms = Alarms(from_data({"triggers": triggers}).trigger_factors)
    return [alarm for pair in enumerate(series) if (alarm := alarms.on_steps([pair]))]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.1])
def test_a_lasting_slowdown_is_caught_once_within_ten_steps(noise):
    generator, caught = random.Random(1), 0
    for _ in range(200):
        onset = generator.randrange(60, 300)
        series = enumerate(healthy(generator, onset + 100, noise))
        found = alarms_in([wall * (1.5 if n >= onset else 1) for n, wall in series], slowdown=1.5)
        assert len(found) <= 1
        caught += any(onset <= alarm.step < onset + 10 for alarm in found)
    assert caught >= 190


@pytest.mark.parametrize("every", [None, 4])
def test_a_small_slowdown_is_caught_in_heavy_noise_and_between_rollouts(every):
    generator, caught = random.Random(4), 0
    for _ in range(200):
        onset = generator.randrange(200, 600)
        series = [
            wall * (1.3 if n >= onset else 1) * (20 if every and n % every == 0 else 1)
            for n, wall in enumerate(healthy(generator, onset + 100, 0.2))
        ]
        caught += [alarm.step >= onset for alarm in alarms_in(series, slowdown=1.3)] == [True]
    assert caught >= 190


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_a_healthy_series_raises_no_alarm(noise):
    assert alarms_in(healthy(random.Random(2), 50_000, noise), slowdown=1.5, drift=1.2) == []


def test_a_machine_that_wanders_raises_no_alarm_and_hides_no_slowdown():
    assert alarms_in(restless(random.Random(5), 20_000, 0.05), slowdown=1.5, drift=1.2) == []
    generator, caught = random.Random(6), 0
    for _ in range(100):
        series = enumerate(restless(generator, 400, 0.05))
        found = alarms_in([wall * (1.5 if n >= 300 else 1) for n, wall in series], slowdown=1.5)
        caught += [alarm.step >= 300 for alarm in found] == [True]
    assert caught >= 95


def test_a_slow_drift_is_no_slowdown_but_is_caught():
    series = [w * (1 + n / 10_000) for n, w in enumerate(healthy(random.Random(3), 4000, 0.05))]
    (alarm,) = alarms_in(series, slowdown=1.5, drift=1.2)
    assert alarm.kind == "drift" and 2000 < alarm.step < 3000


@pytest.mark.parametrize(
    ("used", "fires"),
    [
        (lambda n: 1000 + 3 * n, True),
        (lambda n: 1000 + 900 * (n > 50), False),
        (lambda n: 1000 + 900 * (n % 3), False),
    ],
)
def test_a_leak_fires_but_a_jump_or_a_saw_tooth_does_not(used, fires):
    alarms = Alarms({"memory_growth": 1.3})
    alarms.on_steps((step, 1) for step in range(10))
    assert any(alarms.on_memory(n, 500, used(n)) for n in range(150)) == fires


def test_waiting_is_not_taken_for_straggling():
    def rank(wall=100, **times):
        names = ("data", "forward", "optimizer", "gc", "backward_cpu")
        return {"wall_us": wall} | {f"{name}_us": times.get(name, 5) for name in names}

    # DDP broadcasts buffers as forward begins, so that is where rank 0 waits.
    found = from_medians({0: rank(forward=66), 1: rank(data=64)})
    assert (found.rank, found.phase) == (1, "data_loading")
    assert from_medians({0: rank(), 1: rank(forward=9)}) is None
    assert from_medians({0: rank(wall=40), 1: rank(data=65)}) is None  # They never meet.
