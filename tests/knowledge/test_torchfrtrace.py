"""torchfrtrace's output, pasted in place of the dumps, in the formats that it has had."""

import pytest
from logged import report, verdict

from commsan.readers.logs.torchfrtrace import TorchfrtraceOutput

TYPE = "COLLECTIVE_TYPE_MISMATCH, Expected collective type: 'all_reduce' does not match"
STATE = "COLLECTIVE_STATE_MISMATCH, Expected state: 'started' does not match"
OLDEST = "for group 0:default_pg collective nccl:all_reduce "


def block(errors, members="{0, 1, 2, 3}", header="Collective sequence number: 7 has errors"):
    listed = ", ".join(f"Culprit rank {rank}; Error type: {how}" for rank, how in errors.items())
    return (
        f"{header}\ngroup info: 0:default_pg\ncollective: nccl:all_reduce\ninput sizes: [[8]]\n"
        f"expected ranks: {members}\ncollective state: scheduled\nerror msg: {listed}\n"
    )


def finding(text):
    return report(text).root_cause


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Not all ranks joining collective 5 at entry 4\nmissing ranks: {0, 3}\n",
            ("collective.missing-rank", (0, 3)),
        ),
        (
            f"Not all ranks joining collective {OLDEST} Missing ranks are {{1}}  [[8]]\n",
            ("collective.missing-rank", (1,)),
        ),
        (
            f"Collective 6 errors {OLDEST}\n"
            "Found errors: Error rank 1, MatchState.SIZE_OR_SYNTAX_MISMATCH\n",
            ("collective.shape-mismatch", ()),
        ),
        (block({1: STATE}), ("timeout.unexplained", ())),
    ],
)
def test_verdict(text, expected):
    assert verdict(text) == expected


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        (block({2: TYPE}), (2,)),
        (block({1: TYPE, 2: TYPE, 3: TYPE}), (0,)),
        (block({1: STATE, 2: TYPE, 3: STATE}), (2,)),
        (block({4: TYPE}, "{0, 4}"), (0, 4)),
        (block({1: TYPE, 2: TYPE, 3: TYPE}, "4", "Collective 7 at entry 6 errors"), (0,)),
        (block({1: TYPE}, "4").replace("0:default_pg", "3:mesh_tp"), ()),
    ],
)
def test_the_minority_is_blamed_whoever_the_analyser_calls_a_culprit(text, ranks):
    found = finding(text)
    assert (found.cause, found.ranks) == ("collective.op-mismatch", ranks)


def test_the_collective_is_named():
    assert finding(block({2: TYPE})).context == ("group default_pg, all_reduce #7",)


def test_one_block_says_nothing_about_the_next():
    output = TorchfrtraceOutput()
    *_, last = (output.fields(line) for line in block({2: TYPE}).splitlines())
    assert last["parties"] == "0 1 3|2"
    assert output.fields(f"error msg: Culprit rank 1; Error type: {TYPE}") == {}
