"""Later attempts that fail only because of the attempt before them."""

import re

from commsan.analysis.verdict.observation import Observation
from commsan.model.logs import LoggedAttempt

_NEXT_COMMAND_S, _RENDEZVOUS_S = 180, 2100
_MISSING_OUTPUT = re.compile(
    r"(?:FileNotFoundError|no file named|does not exist).*(?:checkpoint|ckpt|output|result)"
)


def as_consequence(earlier: LoggedAttempt, later: LoggedAttempt, root: Observation | None) -> str:
    """Return how the later attempt's failure follows from the earlier one's, if it does."""
    if root is None or later.last_step:
        return ""
    ends, starts = ([e.time for e in each.events if e.time] for each in (earlier, later))
    pause = min(starts) - max(ends) if ends and starts else None
    causes = [e for e in later.events if e.is_uncaught and e.signature.role == "cause"]
    if causes and all(_MISSING_OUTPUT.search(event.text) for event in causes):
        # In nohup.out, each launch is one that a person typed.
        is_next = "nohup" not in causes[0].file if pause is None else pause < _NEXT_COMMAND_S
        return "the job's later commands did not find what it was to write" if is_next else ""
    are_fewer = {event.file for event in later.events} != {event.file for event in earlier.events}
    is_alone = root.finding.cause in ("rendezvous.incomplete", "rendezvous.unreachable")
    if is_alone and are_fewer and (pause is None or pause < _RENDEZVOUS_S):
        return "some nodes started again, and did not find the others"
    return ""
