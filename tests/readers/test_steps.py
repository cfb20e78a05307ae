"""The summary of a rank's training loop."""

from hypothesis import given, settings
from hypothesis import strategies as st

from commsan.model.frames import Frame
from commsan.model.steps import SKIPS_AT_EACH_END
from commsan.readers.recording.slots import Decoder
from commsan.readers.recording.steps import StepLog

LINES = {"batch": 1, "forward": 2, "backward": 3}


class LinesAsStacks(Decoder):
    def frames(self, stack):
        return (Frame("train.py", stack),)


def summary_of(steps, crops=1):
    """Each step lists the iterations that it gave up, by the last thing that they reached."""
    log = StepLog(LinesAsStacks(print))
    whole = ["batch", *["forward"] * crops, "backward"]
    for number, given_up in enumerate(steps, 1):
        kinds = [kind for last in given_up for kind in whole[: whole.index(last) + 1]]
        for kind in (*kinds, *whole):
            log.take({"event": "mark", "kind": kind, "stack": LINES[kind], "batches": 0})
        log.take({"event": "step", "step": number, "over": True})
    return log.summary()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["batch", "forward"]), max_size=2), min_size=1, max_size=60)
)
def test_counts_every_skip_and_places_the_first(steps):
    summary = summary_of(steps)
    assert (summary.backward_passes, summary.skipped) == (len(steps), sum(map(len, steps)))
    assert len(summary.skips) <= 2 * SKIPS_AT_EACH_END
    first = [(n, LINES[each[-1]]) for n, each in enumerate(steps, 1) if each][:1]
    assert [(skip.step, skip.reached[0].line) for skip in summary.skips[:1]] == first


def test_passes_that_repeat_in_every_step_leave_room_for_a_late_skip():
    summary = summary_of([[]] * 500 + [["batch"]] + [[]] * 500, crops=3)
    assert [(skip.step, skip.count) for skip in summary.skips] == [(1, 2), (501, 3), (502, 2)]
