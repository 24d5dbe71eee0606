"""The time that each of the monitor's samples stands for."""

from types import SimpleNamespace

from stepscope.monitor.stacks import samples


def test_no_sample_has_a_negative_length_when_a_job_turns_out_to_have_roles(monkeypatch):
    process = SimpleNamespace(workers_folder="", connection=True, has_ended=False, ticked_at=0)
    sampled, taken = samples.ProcessSampler(process, None, lambda: None), []
    monkeypatch.setattr(sampled, "_sample", taken.append)
    sampled.start()
    for period_s, has_roles in ((50, False), (0.1, True), (0.1, True)):
        sampled.has_roles = has_roles
        sampled.take(period_s, 1)
    assert len(taken) == 3 and min(sample.us for sample in taken) >= 0
