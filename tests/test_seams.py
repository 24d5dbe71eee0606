"""A new back end, collector or finding is one class, and an adviser one function."""

import pytest
import traces
from harness import manifest_of, steps_in
from recordings import recording

from stepscope.analysis import advisers, analyse
from stepscope.analysis.advisers.cost import Advice
from stepscope.analysis.digests import store_digest
from stepscope.analysis.rules import registry
from stepscope.analysis.rules.rule import TraceRule


def test_a_new_back_end(launch, unharmed):
    job = launch("""
        import dataclasses, stepscope
        from stepscope.job.backends import registry
        from stepscope.job.backends.backend import Backend

        class Toy(Backend):
            device, packages, synchronized = "TOY", ("numpy",), 0
            def in_use(self): return True
            def synchronize(self): Toy.synchronized += 1
            def memory_gauge(self): return lambda: 4096
            def choose(self, config):
                return dataclasses.replace(registry.CPU.choose(config), profiler="toy")
            def recorder(self, *arguments): return registry.CPU.recorder(*arguments)
            def postprocess(self, trace, config): return trace.with_name("parsed").touch()

        registry.ACCELERATORS.append(Toy())
        with stepscope.Timers()("span"): pass
    """).started()
    trace = job.capture(active=2, analyse=True)
    manifest = manifest_of(trace)
    assert (manifest["backend"], list(manifest["versions"])) == ("toy", ["stepscope", "numpy"])
    assert trace.with_name("parsed").exists() and not trace.with_name("rank0.digest").exists()
    assert job.value("Toy.synchronized") == 2
    job.until(lambda: (job.status()["recent"] or {}).get("device_bytes") == 4096)
    unharmed(job)


def test_a_new_collector_and_one_that_fails(launch, unharmed):
    job = launch("""
        from stepscope.job.capture import collectors
        from stepscope.job.capture.collectors import Collector

        class Counting(Collector):
            name = "counting"
            def start(self): self.first = step
            def stop(self): self.last = step
            def save(self, stem):
                stem.with_suffix(".count").write_text(str(self.last - self.first))
                return [stem.with_suffix(".count")]

        class Broken(Collector):
            name = "broken"
            def start(self): raise ValueError("planted")
            stop = start
            def save(self, stem): raise ValueError("planted")

        collectors.COLLECTORS += [Counting, Broken]
    """).started()
    trace = job.capture(active=3, cprofile=True)
    manifest = manifest_of(trace)
    assert manifest["files"] == {
        "cprofile": ["rank0.prof", "rank0.prof.txt"],
        "counting": ["rank0.count"],
        "samples": ["rank0.samples"],
    }
    assert trace.with_name("rank0.count").read_text() == "3" and len(steps_in(trace)) == 3
    assert manifest["warnings"] == ["the broken collector failed: ValueError: planted"]
    unharmed(job)


def test_a_new_adviser_changes_only_the_words(monkeypatch):
    def advise(cost):
        return Advice("counting", f"It counts in {cost.owner.name}", "it does", "Do not.")

    (plain,) = analyse(recording("metric")).findings
    monkeypatch.setattr(advisers, "ADVISERS", [advise, *advisers.ADVISERS])
    (advised,) = analyse(recording("metric")).findings
    assert (advised.kind, advised.remedy, advised.claim) == ("counting", "Do not.", "cost")
    assert (advised.share, advised.saving_us) == (plain.share, plain.saving_us)


class Sorting(TraceRule):
    kind = "sorting"
    summary, evidence, remedy = "It sorts", "{culprits} takes {lost}", "Do not."

    def measure(self, measured):
        host = measured.timeline.host
        return measured.of_events(host, measured.timeline.is_operator)


@pytest.fixture
def digested(tmp_path):
    """A trace whose digest was stored before the new finding."""
    trace = traces.steady(tmp_path / "rank0.pt.trace.json", [1000, 1000], "aten::sort")
    store_digest(trace)
    return trace


def test_a_digest_that_lacks_a_new_findings_measure_is_rebuilt(digested, monkeypatch):
    monkeypatch.setattr(registry, "RULES", [*registry.RULES, Sorting()])
    (finding,) = analyse(digested.parent).findings
    assert (finding.kind, finding.share) == ("sorting", 0.9)
    assert finding.evidence == "On rank 0, aten::sort takes 900 us."


def test_without_the_trace_the_report_says_what_it_did_not_look_for(digested, monkeypatch):
    digested.unlink()
    assert analyse(digested.parent).notes == []
    monkeypatch.setattr(registry, "RULES", [*registry.RULES, Sorting()])
    assert "not looked for: sorting." in analyse(digested.parent).notes[0]
