from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from stepscope.config.loader import from_data
from stepscope.config.model import Request
from stepscope.job.capture import state_machine
from stepscope.job.capture.state_machine import Mark, Note, Prepare, Record, Stop


class Run:
    """Drives the machine as the runner does, skipping the steps that it sleeps through."""

    def __init__(self):
        self.state, self.step, self.actions, self.asked = state_machine.State(), 0, [], 0

    def apply(self, result):
        self.state, actions = result
        self.actions += actions

    def ask(self, interjects=False, **keys):
        config, self.asked = from_data(keys), self.asked + 1
        request = Request(str(self.asked), config, "test", config.start_step, interjects=interjects)
        self.apply(state_machine.on_request(self.state, self.step, request, 0))
        return self

    def steps(self, count, obstacle=None):
        for _ in range(count):
            self.step += 1
            if self.step >= state_machine.wake_step(self.state):
                self.apply(state_machine.advance(self.state, self.step))
                self.apply(state_machine.try_open(self.state, self.step, obstacle))
        return self

    def recorded(self):
        return [action.step for action in self.actions if isinstance(action, Record | Mark)]

    def notes(self):
        return [
            (action.kind, action.message) for action in self.actions if isinstance(action, Note)
        ]


def test_warmup_steps_are_dropped():
    assert Run().ask(start_step=5, warmup=2, active=3).steps(20).recorded() == [7, 8, 9]


def test_a_series():
    assert Run().ask(start_step=-1, every=4, repeat=3).steps(30).recorded() == [1, 5, 9]
    assert Run().ask(start_step=2, active=2, repeat=2).steps(30).recorded() == [2, 3, 4, 5]
    assert Run().ask(start_step=5, every=10).steps(30).ask(start_step=0).steps(30).recorded() == [
        5,
        15,
        25,
    ]


def test_a_series_goes_on_around_a_single_capture():
    run = Run().ask(start_step=5, every=10).steps(8).ask(interjects=True, start_step=-1, active=2)
    run.steps(2).ask(interjects=True, start_step=34, active=2).steps(40)
    assert run.recorded() == [5, 9, 10, 15, 25, 34, 35, 45]


def test_a_series_keeps_its_grid_and_its_count_past_an_obstacle():
    run = Run().ask(start_step=2, every=3, repeat=2).steps(3).steps(3, "busy").steps(20)
    assert run.recorded() == [2, 8]
    assert ("skipped", "no window at step 5: busy") in run.notes()


def test_a_request_during_a_window_runs_after_it():
    run = Run().ask(start_step=1, active=4).steps(2).ask(start_step=3).steps(9)
    assert run.recorded() == [1, 2, 3, 4, 5]


def test_a_request_that_captures_nothing_says_why():
    for keys, why in [
        ({"start_step": 4}, "has passed; the job is at step 4"),
        ({}, "start_step is left out"),
        ({"start_step": -1, "is_rank": True}, "rank_list is empty"),
    ]:
        run = Run().steps(4).ask(**keys).steps(9)
        assert not run.recorded()
        assert why in run.notes()[0][1]


requests = st.fixed_dictionaries(
    {"start_step": st.integers(-1, 25), "warmup": st.integers(0, 2), "active": st.integers(1, 3)},
    optional={"repeat": st.integers(0, 3), "every": st.integers(5, 8), "is_rank": st.booleans()},
)
events = st.one_of(
    st.tuples(st.just("ask"), requests),
    st.tuples(st.just("steps"), st.integers(1, 6)),
    st.tuples(st.sampled_from(["blocked", "jump", "renumber"]), st.integers(1, 6)),
    st.tuples(st.sampled_from(["failure", "over budget"]), st.none()),
)


@settings(max_examples=500)
@given(st.lists(events, max_size=30))
def test_starts_and_stops_pair_and_no_request_vanishes(history):
    run = Run()
    for event, value in history:
        if event == "ask":
            run.ask(**value)
        elif event in ("steps", "blocked"):
            run.steps(value, "busy" if event == "blocked" else None)
        elif event == "failure":
            run.apply(state_machine.cut(run.state, "failed"))
        elif event == "over budget":
            run.step += 1
            run.apply(state_machine.advance(run.state, run.step, "over budget"))
        else:
            run.step += value
            if event == "renumber":
                run.apply(state_machine.on_renumber(run.state, run.step))
    run.apply(state_machine.drop_pending(run.state, "ended"))
    run.apply(state_machine.cut(run.state, "ended"))

    window, marks, opened = None, 0, Counter()
    for action in run.actions:
        if isinstance(action, Prepare):
            assert window is None and action.step >= action.planned
            window, marks = action.request, 0
            opened[window.id] += 1
        elif isinstance(action, Record | Mark):
            assert window is not None and (marks == 0) == isinstance(action, Record)
            marks += 1
        elif isinstance(action, Stop):
            assert window is not None and action.began == (marks > 0)
            assert action.reason or action.recorded == marks == window.config.active
            window = None
    assert window is None

    notes = [action for action in run.actions if isinstance(action, Note)]
    answered = [note.request.id for note in notes if note.kind in ("accepted", "ignored")]
    assert answered == [str(number + 1) for number in range(run.asked)]
    dropped = {note.request.id for note in notes if note.kind == "dropped"}
    for request in (note.request for note in notes if note.kind == "accepted"):
        assert (opened[request.id] == request.config.window_count) != (request.id in dropped)
