"""The fixes for a Python exception, whether a log or a recording shows it."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from commsan.knowledge.exceptions.remedies import remedy_for
from commsan.model.frames import Frame, name_line, user_frames
from commsan.model.ranks import name_ranks
from commsan.model.words import listed

_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!\b\d\.)\s+(?=[A-Z(])|\n\s*\n")
_ADVISES = re.compile(
    r"(?:Please|Try|Consider|Make sure|Ensure|Set|Use|Pass|Install|Upgrade|Run|Check|Call|Hint"
    r"|To (?:fix|avoid|resolve|use|enable|disable))\b"
    r"|.*\b(?:[Yy]ou (?:can|should|need to|must|may want)|please|consider|try)\b"
)
_LONGEST_ADVICE = 500


class Spread(NamedTuple):
    """Which ranks raised an exception, and which are known to have got past that point.

    A rank that is only silent is in neither: the launcher may have stopped it on its way there.
    """

    raised: Collection[int] = ()
    waited: Collection[int] = ()
    size: int | None = None  # of the job
    host_of: Mapping[int, str] = {}

    def who(self) -> str:
        """Name the ranks that raised, and their hosts too if no rank there got past that point."""
        hosts = {self.host_of.get(rank, "") for rank in self.raised}
        spared = {self.host_of.get(rank, "") for rank in self.waited}
        is_by_host = hosts.isdisjoint(spared) and "" not in hosts | spared
        return name_ranks(self.raised) + (f" on {listed(sorted(hosts))}" if is_by_host else "")


def exception_fixes(
    chain: Sequence[str], frames: Sequence[Frame], spread: Spread, headline: str
) -> tuple[str, ...]:
    """`chain` quotes the exception, and then any that were raised in handling it."""
    advice = _own_advice(chain[0], headline)
    if not (remedy := remedy_for(chain, frames)):
        return (*advice, *_for_unknown(frames, spread))
    is_partial = remedy.if_only_some and spread.raised and spread.waited
    lead = [remedy.if_only_some.format(who=spread.who())] if is_partial else []
    return (*lead, *remedy.fix, *advice)


def _own_advice(text: str, headline: str) -> tuple[str, ...]:
    """Return the whole sentences of advice in a message that its headline has no room for."""
    # The first sentence states the error, and the last may have been cut off.
    sentences = [" ".join(each.split()) for each in _SENTENCE_END.split(text)[1:]]
    advice = ""
    for sentence in sentences:
        is_new = sentence.endswith((".", "!")) and sentence not in headline
        if is_new and _ADVISES.match(sentence) and len(advice + sentence) < _LONGEST_ADVICE:
            advice += f" {sentence}"
    return (f"The message goes on:{advice}",) if advice else ()


def _for_unknown(frames: Sequence[Frame], spread: Spread) -> tuple[str, ...]:
    places = [name_line(frame) for frame in user_frames(frames)]
    if not places:
        start = "Find where it is raised: no traceback is shown, so have the program print one."
    elif len(places) == 1:
        start = f"Start at {places[0]}, and check the values that reach that line."
    else:
        start = f"Start at {places[0]}: what it calls raises at {places[1]}."
    if spread.raised and spread.waited:
        scope = (
            f"Only {spread.who()} raised it while other ranks waited, so look at what differs "
            "there: the batch, a branch on the rank, or the node."
        )
    elif len(spread.raised) == spread.size != 1:
        scope = (
            "Every rank raised it, so look at what they share: the code, its configuration and "
            "its inputs. A smaller job should fail the same way."
        )
    else:
        scope = "To reproduce it, try the same configuration in one process, under `python -m pdb`."
    return start, scope
