"""Splits a launcher's own options from the command that it starts."""

from collections.abc import Callable
from typing import NamedTuple

from commsan.readers.scripts.scope import Words
from commsan.readers.scripts.text import NOTHING, Text


class Option(NamedTuple):
    """An option with its value, and the word that names it."""

    name: str
    value: Text
    word: Text


def split_options(words: Words, takes_value: Callable[[str], object]) -> tuple[list[Option], Words]:
    """A word that is wholly unknown may hold options, and is given the name ""."""
    options: list[Option] = []
    index = 0
    while index < len(words):
        word = words[index]
        if word.chars == "--":
            return options, words[index + 1 :]
        if not word.chars.startswith("-"):
            following = words[index + 1].chars if index + 1 < len(words) else ""
            if word.chars.strip() and (
                len(word) > 1 or word.known or not following.startswith("-")
            ):
                break
            options.append(Option("", word, word))
        elif not word.chars.startswith("--") and len(word) > 2 and takes_value(word.chars[:2]):
            options.append(Option(word.chars[:2], word[2:].without("^="), word))
        else:
            name, value = word.partition("=")
            if value is None and takes_value(name) and index + 1 < len(words):
                index += 1
                value = words[index]
            options.append(Option(name, value or NOTHING, word))
        index += 1
    return options, words[index:]
