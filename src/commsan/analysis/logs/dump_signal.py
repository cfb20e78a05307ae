"""Tell a dump signal that no timeout caused from one that a timeout did."""

import re

from msgspec.structs import replace

from commsan.analysis.logs.outcome import went_on
from commsan.analysis.logs.setups import values
from commsan.analysis.logs.unrecovered import before, same_process
from commsan.analysis.logs.wording import ranks_of
from commsan.knowledge.known_bugs.schema import ON
from commsan.knowledge.signatures.dump_signal import ENDED, FIXES, RELAYED, SENDER, SENT
from commsan.model.finding import Finding
from commsan.model.log_signature import TIMEOUT
from commsan.model.logs import LoggedAttempt
from commsan.model.ranks import name_ranks

_VARIABLE = "TORCH_NCCL_EXTRA_DUMP_ON_EXEC"
_EXAMINED = 64


def stray_signal(attempt: LoggedAttempt) -> tuple[LoggedAttempt, Finding] | None:
    """Return the attempt without the signal's lines, and a finding that is an error if it killed.

    A log of only the ranks that were told of a real timeout looks much the same, so it must
    show the sender too, or that the job went on.
    """
    relays = [event for event in attempt.events if event.signature.cause == TIMEOUT]
    if not relays or not all(RELAYED.search(event.text) for event in relays):
        return None
    ended = [event for event in relays if event.signature is ENDED]
    # A rank that is told to dump may leave out the stacks too, but only after it was told.
    sent = [
        event
        for event in [each for each in attempt.events if each.signature is SENT][:_EXAMINED]
        if not any(
            before(each, event) and same_process(each, event) is not False for each in relays
        )
    ]
    named = {int(found[1]) for event in relays if (found := SENDER.search(event.text))}
    is_heard = bool(named) and named <= attempt.hosts.keys()
    is_set = bool(re.fullmatch(ON, values(attempt, "variable").get(_VARIABLE, "")))
    was_survived = not ended and all(map(went_on, relays))
    if not (sent or was_survived or (is_heard and (is_set or ended))):
        return None
    senders = sorted(named) or ranks_of(sent)
    sender = name_ranks(senders) if senders else "a rank"
    victims = name_ranks(ranks_of(ended)) if ranks_of(ended) else "a process"
    outcome = f"torch aborted {victims}" if ended else "torch aborts any rank that runs on for long"
    finding = Finding(
        cause=SENT.cause,
        severity="error" if ended else "warning",
        certainty="likely" if sent or is_set else "possible",
        summary=f"{outcome} after a dump signal from {sender}, although no collective timed out",
        evidence=tuple(event.evidence() for event in (*sent[:1], relays[0], *ended[:1])),
        fix=FIXES,
        attempt=attempt.number,
        context=(
            f"with {_VARIABLE}=1, a rank sends it when it aborts a group or exits without "
            "destroying it; the others abort TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC later",
        ),
    )
    rest = tuple(event for event in attempt.events if event.signature.cause != TIMEOUT)
    return replace(attempt, events=rest), finding
