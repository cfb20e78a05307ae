"""Gathers what torchfrtrace says about one collective, over the lines before its verdict."""

import re

from commsan.model.words import listed
from commsan.readers.logs.text import MAX_LINE_BYTES

CUES = (
    *("joining collective", "Collective sequence number: ", " errors for group ", " at entry "),
    *("group info: ", "expected ranks: ", "collective: nccl:", "collective: gloo:"),
    *("collective: xccl:", "collective: hccl:"),
)
_HEADER = re.compile(
    r"(?:Not all ranks joining collective|mismatch in the collective|\bCollective)"
    r"(?:[,:]? sequence number: (?P<new>\d+)| (?P<old>\d+) at entry"
    r"|(?: \d+)?(?: errors)? +for group)"
)
_DETAILS = {
    "group": re.compile(r"(?:group info:|for group) (?:\w+:)?(\S+)"),
    "call": re.compile(r"collective:? \w+:(\w+)"),
    "members": re.compile(r"expected ranks: \{([\d, ]+)\}"),
    "size": re.compile(r"expected ranks: (\d{1,6})\b"),
}
_DIFFERENCE = re.compile(r"(?:Culprit|Error) rank (\d{1,7})[;,] ")


class TorchfrtraceOutput:
    """Takes the lines of one file that hold a cue or match a signature."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def fields(self, text: str) -> dict[str, str]:
        """Return what the block so far adds to the fields of a signature that matches this line.

        `place` names the collective. `parties` holds the ranks that agree with each other, as in
        "0 2 3|1", where the block shows the whole group.
        """
        if "ollective" in text and (header := _HEADER.search(text)):
            self._known = {"number": header["new"] or header["old"] or ""}
        if not self._known:
            return {}
        for name, pattern in _DETAILS.items():
            if found := pattern.search(text):
                self._known[name] = found[1]
        if not any(words in text for words in ("issing ranks", "_MISMATCH")):
            return {}
        fields = {"place": self._place(), "parties": self._parties(text)}
        self._known = {}
        return {name: value for name, value in fields.items() if value}

    def _place(self) -> str:
        known = self._known
        number = f" #{known['number']}" if known["number"] else ""
        group = f"group {known['group']}" if "group" in known else ""
        return listed(filter(None, [group, known.get("call", "collective") + number]))

    def _parties(self, text: str) -> str:
        """The analyser lists each rank that differs from the first one, and how."""
        members = self._known.get("members", "").replace(",", " ").split()
        if not members and self._known.get("group") == "default_pg":
            members = [str(rank) for rank in range(int(self._known.get("size", "0")))]
        _, *pieces = _DIFFERENCE.split(text)
        # A rank that is only further along made the same call.
        differences = {
            rank: how.strip(" ,.")
            for rank, how in zip(pieces[::2], pieces[1::2], strict=True)
            if "STATE_MISMATCH" not in how
        }
        parties: dict[str, list[str]] = {}
        for rank in members:
            parties.setdefault(differences.get(rank, ""), []).append(rank)
        # A line that was cut short lists too few ranks to count.
        is_whole = len(text) < MAX_LINE_BYTES // 2
        return "|".join(map(" ".join, parties.values())) if differences and is_whole else ""
