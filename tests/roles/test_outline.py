"""What the source shows: generation among other loops, and a poll among other sleeps."""

import pytest

from stepscope.monitor.stacks.source import Outline


def marked(source):
    lines = source.replace(";", "\n").split("\n")
    return Outline("\n".join(lines)), next(n for n, line in enumerate(lines, 1) if "#" in line)


@pytest.mark.parametrize(
    ("source", "feeds_back"),
    [
        ("for _ in range(9):; cut = x[-8:]; y, _ = self(cut) #; x = cat((x, draw(y)))", True),
        ("while not done:; action = policy(seen) #; seen, done = env.step(action)", True),
        ("for _ in range(9):; y = model(tensor(tokens)) #; tokens.append(y.argmax())", True),
        ("for n in range(9):; y = model(input_ids=ids[:n]) #; ids[n] = y.argmax()", True),
        ("for x, y in loader:; total = add(total, loss(model(x), y)) #", False),
        ("for k in range(9):; x, y = batch(); z, loss = model(x, y) #; losses[k] = loss", False),
        ("for i in range(9):; x = batch(i); y, hidden = model(x, hidden) #", False),
        ("for x in loader:; x = model(x) #", False),
    ],
)
def test_a_loop_generates_if_the_model_gets_its_own_output(source, feeds_back):
    outline, line = marked(source)
    assert [loop[2] for loop in outline.loops_around(line)] == [feeds_back]


@pytest.mark.parametrize(
    ("source", "polls"),
    [
        ("while not exists(path):; sleep(1) #", True),
        ("while True:; if ready():;  break; sleep(1) #", True),
        ("while True:; if empty():;  sleep(1) #;  continue; work()", True),
        ("while True:; try:;  work(); except Empty:;  sleep(1) #", True),
        ("while True:; sleep(1) #", False),
        ("while time() < end:; sleep(1) #", False),
        ("while True:; x = get(); if x is None:;  break; sleep(1) #; put(x)", False),
        ("while running():; if rank == 1:;  sleep(1) #; work()", False),
    ],
)
def test_a_sleep_is_a_wait_only_between_two_looks(source, polls):
    outline, line = marked(source)
    assert (line in outline.polls) == polls
