"""The one test, and the verdict of `diff` that rests on it."""

import numpy as np
import pytest

from stepscope.analysis import significance
from stepscope.analysis.significance import LaunchTimes, slower_by


def in_spells(generator, count=400, spell=20):
    """A machine whose speed holds for a while, and then jumps."""
    speeds = generator.normal(0, 0.1, count + 1)[np.cumsum(generator.random(count) < 1 / spell)]
    return 1 + speeds + generator.normal(0, 0.03, count)


@pytest.mark.parametrize(
    ("rate", "freedom", "size"), [(0.05, 1, 12.706), (0.05, 4, 2.776), (0.01, 15, 2.947)]
)
def test_students_t_is_that_of_the_tables(rate, freedom, size):
    assert significance.student(rate, freedom) == pytest.approx(size, abs=0.001)


@pytest.mark.parametrize("tries", [1, 10])
def test_the_false_alarm_rate_holds_for_noise_that_comes_in_spells(tries):
    generator = np.random.default_rng(0)

    def alarms(shift):
        pairs = ((in_spells(generator), in_spells(generator) + shift) for _ in range(tries))
        return any(significance.difference(*pair, tries=tries).is_real for pair in pairs)

    assert np.mean([alarms(0) for _ in range(5000 // tries)]) <= 0.015
    assert np.mean([alarms(0.3) for _ in range(100)]) >= 0.9


def test_an_interval_holds_the_true_share():
    counts = np.random.default_rng(0).binomial(200, 0.1, 1000)
    intervals = [significance.share_interval(count / 200, 200) for count in counts]
    assert 0.93 < np.mean([low <= 0.1 <= high for low, high in intervals]) < 0.98


def launches(generator, count, more, offset):
    """Each has a speed of its own, which slows backward as much as the rest."""
    for number in range(count):
        speed = generator.lognormal(0, 0.15) * significance.stretches(in_spells(generator))
        backward = 5000 * speed * generator.normal(1, 0.02, len(speed))
        yield LaunchTimes(
            backward + (5000 + 10_000 * more) * speed, backward, started=number + offset
        )


@pytest.mark.parametrize("count", [1, 5])
def test_equal_code_passes_on_a_machine_that_swings_and_slower_code_does_not(count):
    generator = np.random.default_rng(0)

    def compared(more):
        sides = list(launches(generator, count, 0, 0)), list(launches(generator, count, more, 0.5))
        return slower_by(*sides, more_work=1, is_the_same_graph=True)

    assert np.mean([compared(0).low > 0 for _ in range(500)]) <= 0.01
    assert np.mean([compared(0.4).low > 0 for _ in range(100)]) > 0.9
    assert np.mean([compared(0.4).high < 5 for _ in range(100)]) == 0


def test_bursts_of_waiting_in_some_launches_hide_no_added_work_and_add_none():
    def side(work_us, offset, waits_us):
        for number, (speed, wait_us) in enumerate(
            zip((1, 2, 1.3, 1.1, 1.6), waits_us, strict=True)
        ):
            own_us = np.full(8, speed * work_us + wait_us)
            gauge_us, on_a_core = np.full(8, speed * 1000), 1 - wait_us / own_us[0]
            yield LaunchTimes(
                own_us, gauge_us, on_a_core, doubt_us=wait_us, started=number + offset
            )

    before = list(side(3000, 0, (0, 0, 1000, 0, 100)))
    equal, slower = (list(side(us, 0.5, (900, 0, 0, 1200, 0))) for us in (3000, 3600))
    assert slower_by(before, equal, more_work=1, is_the_same_graph=True).low <= 0
    assert slower_by(before, slower, more_work=1, is_the_same_graph=True).low > 15


def test_a_step_that_does_twice_the_work_in_twice_the_time_is_no_slower():
    steps = np.linspace(990, 1010, 8)
    sides = [LaunchTimes(steps, steps / 2)], [LaunchTimes(2 * steps, steps)]
    assert slower_by(*sides, more_work=2, is_the_same_graph=False).measured == 0
    assert slower_by(*sides, more_work=1, is_the_same_graph=False).low > 50
