"""What a scheduler is told to do never contradicts what a person is told to do."""

import re

import pytest
from logged import report

from commsan.analysis.verdict.action import with_action
from commsan.knowledge.signatures.catalogue import SIGNATURES

# A job that was stopped from outside is resumed, whatever else its fix has to say.
DECISIVE = [
    signature
    for signature in SIGNATURES
    if signature.role in ("cause", "link") and signature.cause != "process.terminated"
]


@pytest.mark.parametrize("signature", DECISIVE, ids=lambda each: each.example[-60:])
def test_action_agrees_with_the_first_fix(signature):
    found = with_action(report(f"{signature.example}\n"))
    fix, action = found.root_cause.fix[0], found.action
    if signature.action and signature.action != "exclude":
        assert action == signature.action
    assert bool(re.search(r"\b(?:Resubmit|Restart the job)\b", fix)) == (
        action in ("retry", "exclude")
    )
    if re.search("Resubmit without|without it", fix):
        assert signature.cause == "device.hardware"


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("transport.cpp:287: Unable to initialize any transports. returning error.", "fix"),
        ("n1:7:7 [0] NCCL WARN Error: network AWS Libfabric not found.", "fix"),
        ("n1:7:7 [0] NCCL WARN NET/IB : Got completion from peer n2 with error 12", "retry"),
        ("n1:7:7 [0] NCCL WARN Connect to 10.0.0.7<4000> failed : No route to host", "unknown"),
    ],
)
def test_one_cause_calls_for_different_actions(line, action):
    assert with_action(report(f"{line}\n")).action == action
