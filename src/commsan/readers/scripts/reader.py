"""Reads the files that launch a job, and never runs them."""

import sys
from contextlib import nullcontext
from pathlib import Path

from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.readers.scripts.configs import kind_of_config, read_config
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.dockerfile import read_dockerfile
from commsan.readers.scripts.envfile import apply_env_file
from commsan.readers.scripts.languages import Language, language_of
from commsan.readers.scripts.manifests import Manifests
from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.shell import Shell
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable


class NotAJob(InputError):
    """The file is in another language, or is YAML or JSON with no job in it."""


def read_script(name: str) -> ScriptContext:
    """Find the launches in one file; "-" is standard input.

    Raises `InputError` where none of it is understood. A part that is not becomes a gap.
    """
    context = ScriptContext(Path(name).parent)
    shown = "<stdin>" if name == "-" else name
    kind = None
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
            text = context.take(shown, stream)
        if not text.chars.strip():
            raise Unreadable("is empty")
        if kind := kind_of_config(Path(name).name.lower(), text):
            read_config(kind, text, context)
            return context
        language = language_of(Path(name).name.lower(), text)
    except OSError as error:
        raise InputError(f"{shown}: {error.strerror}") from error
    except Unreadable as error:
        raise (InputError if kind else NotAJob)(f"{shown} {error}") from error
    stopped = ""
    try:
        _read(language, text, context)
    except Unreadable as error:
        stopped = str(error)
    except RecursionError:
        stopped = "is nested too deeply to follow to its end"
    context.finish()
    if stopped and not context.jobs and not context.syntax_errors:
        raise (NotAJob if language == "yaml" else InputError)(f"{shown} {stopped}")
    if stopped:
        context.gaps.append(Gap(file=shown, summary=stopped))
    return context


def _read(language: Language, text: Text, context: ScriptContext) -> None:
    scope = Scope()
    if language == "dockerfile":
        read_dockerfile(text, context)
    elif language == "yaml":
        Manifests(text, context).read()
    elif language == "variables":
        scope.complete = False
        context.not_understood(apply_env_file(text, scope), "NAME=value")
        context.launch(scope)
    else:
        scope.exports_all = language == "sourced"
        try:
            Shell(context).run(text, scope)
        finally:
            if language == "sourced" or context.job_may_follow:
                scope.complete = False
                context.launch(scope, is_certain=False)
