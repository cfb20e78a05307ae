"""The classifier of error text, as the analyses of probes, recordings and snapshots use it."""

import pytest

from commsan.knowledge.signatures.classifier import classify, traits_of
from commsan.model.frames import Frame


def test_the_most_telling_line_wins_wherever_it_stands():
    lines = [
        "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:1191, unhandled system error",
        "NVRM: Xid (PCI:0000:3b:00): 63, pid=411",
        "NVRM: Xid (PCI:0000:3b:00): 79, pid=411, GPU has fallen off the bus.",
    ]
    for order in (lines, lines[::-1]):
        assert classify("\n".join(order)).fields == {"gpu": "0000:3b:00", "xid": "79"}
    assert classify("\n".join(lines[:2])).signature.cause == "error.unexplained"
    assert classify("step 3, loss 2.1 \udcff") is None


def test_frames_decide_where_the_text_does_not():
    frame = Frame(
        file="torch/distributed/distributed_c10d.py", line=9, function="_tensor_to_object"
    )
    assert classify("EOFError: Ran out of input") is None
    assert (
        classify("EOFError: Ran out of input", [frame]).signature.cause == "collective.op-mismatch"
    )


@pytest.mark.parametrize(
    ("text", "trait"),
    [
        ("RuntimeError: Timed out waiting 5000ms for recv operation to complete", "communication"),
        ("DistStoreError: wait timeout after 60000ms", "communication"),
        ("RuntimeError: Connection closed by peer [10.0.0.7]:4000", "communication"),
        ("_pickle.UnpicklingError: invalid load key, '\\x00'.", "communication"),
        ("OutOfMemoryError: Tried to allocate more than 1EB memory.", "communication"),
        ("Fatal Python error: Aborted", "communication"),
        ("*** JOB 71 ON gpu1 CANCELLED AT 10:00:00 DUE TO TIME LIMIT ***", "scheduler"),
        ("*** JOB 71 ON gpu1 CANCELLED AT 10:00:00 DUE TO NODE FAILURE ***", "scheduler"),
        ("Reason: Evicted", "scheduler"),
    ],
)
def test_traits(text, trait):
    assert trait in traits_of(text)


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: DataLoader timed out after 5 seconds",
        "ReadTimeout: HTTPSConnectionPool(host='hub', port=443): Read timed out.",
        "*** JOB 71 ON gpu1 CANCELLED AT 10:00:00 ***",
    ],
)
def test_neither_communication_nor_the_scheduler(text):
    assert traits_of(text).isdisjoint({"communication", "scheduler"})
