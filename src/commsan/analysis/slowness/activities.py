"""The usual reasons for which a job pauses."""

import re

from commsan.model.hot_lines import Stack

COLLECTOR = "garbage collection"
_ACTIVITIES = {
    COLLECTOR: re.compile(r"\bgc\.collect\("),
    "checkpoint": re.compile(r"save|ckpt|(?<!activation_)checkpoint(?!ed|_wrapper)", re.IGNORECASE),
    "evaluation": re.compile(r"(?<![a-z])(eval|valid|test_(step|loop))", re.IGNORECASE),
}


def activity_of(frames: Stack) -> str:
    """Tell from their names what some frames are doing, if that is a usual reason to pause."""
    texts = [f"{frame.function} {frame.code.partition('#')[0]}" for frame in reversed(frames)]
    found = (name for text in texts for name, words in _ACTIVITIES.items() if words.search(text))
    return next(found, "")
