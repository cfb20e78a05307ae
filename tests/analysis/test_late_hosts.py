"""A slow host on NCCL, where only launches and stack samples are known."""

from dataclasses import replace

from timed_jobs import STACKS, Job

from commsan.analysis.slowness.verdict import explain_slowness
from commsan.model.frames import Frame


def test_a_line_counts_although_the_peers_are_in_another_function_on_it(monkeypatch):
    outer = STACKS["load_batch"][-1]
    inner = Frame(outer.file, outer.line, "<lambda>", "main(lambda: load_batch())")
    monkeypatch.setitem(STACKS, "load_batch", (inner, *STACKS["load_batch"][1:]))
    timeline, _ = Job(extra=lambda rank, _, part: (rank, part) == (2, "load_batch")).run()

    (finding,) = explain_slowness(replace(timeline, source="launch")).findings
    assert (finding.ranks, finding.sites[0].function) == ((2,), "<lambda>")
