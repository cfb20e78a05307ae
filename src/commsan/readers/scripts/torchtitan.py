"""The options that torchtitan takes from the TOML file on its command line."""

import re

from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.scope import Words
from commsan.readers.scripts.text import Text, joined

_CONFIG = re.compile(r"--job\.config[_-]file(=|$)")
_OVERRIDE = re.compile(r"--[\w.]*pipeline[_-]parallel[_-]degree\b")
# Matched rather than parsed, because tomllib does not say on which line a value stands.
_DEGREE = re.compile(r"(?m)^[ \t]*(?:\w+\.)?pipeline_parallel_degree[ \t]*=[ \t]*(\d+)")


def options_from_config(words: Words, context: ScriptContext) -> Words:
    """Return the file's pipeline degree as an option, unless the command line gives its own."""
    name = _config_name(words)
    if name is None or any(_OVERRIDE.match(word.chars) for word in words):
        return ()
    config = context.open(name)
    if config is None or not (found := _DEGREE.search(config.chars)):
        return ()
    option = joined([Text.made("--pipeline-parallel-degree="), config[slice(*found.span(1))]])
    return (option.tentative() if name.is_tentative else option,)


def _config_name(words: Words) -> Text | None:
    for index, word in reversed(list(enumerate(words))):
        if found := _CONFIG.match(word.chars):
            return word[found.end() :] if found[1] else next(iter(words[index + 1 :]), None)
    return None
