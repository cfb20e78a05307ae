"""Reads the files that launch a job, and never runs them."""

import sys
from contextlib import nullcontext
from pathlib import Path

from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.dockerfile import is_dockerfile, read_dockerfile
from commsan.readers.scripts.envfile import apply_env_file, is_env_file
from commsan.readers.scripts.manifests import Manifests, is_yaml
from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.shell import Shell
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable


def read_script(name: str) -> ScriptContext:
    """Find the launches in one file; "-" is standard input. Raises `InputError`."""
    context = ScriptContext(Path(name).parent)
    shown = "<stdin>" if name == "-" else name
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
            text = context.take(shown, stream)
    except OSError as error:
        raise InputError(f"{shown}: {error.strerror}") from error
    except Unreadable as error:
        raise InputError(f"{shown} {error}") from error
    if not text.chars.strip():
        raise InputError(f"{shown} is empty")
    if name.lower().endswith((".py", ".ipynb")):
        raise InputError(f"{shown} is Python; give the script that launches it")
    try:
        _read(Path(name).name.lower(), text, context)
    except Unreadable as error:
        context.gaps.append(Gap(file=shown, summary=str(error)))
    except RecursionError:
        context.gaps.append(Gap(file=shown, summary="is nested too deeply to follow to its end"))
    context.finish()
    return context


def _read(name: str, text: Text, context: ScriptContext) -> None:
    scope = Scope()
    is_shell = text.chars.startswith("#!") or name.endswith((".sh", ".sbatch", ".slurm"))
    if not is_shell and is_dockerfile(name, text):
        read_dockerfile(text, context)
    elif not is_shell and is_yaml(name, text):
        Manifests(text, context).read()
    elif name.endswith(".conf") or is_env_file(text):
        scope.complete = False
        apply_env_file(text, scope)
        context.launch(scope)
    else:
        scope.exports_all = name.endswith(".env")
        try:
            Shell(context).run(text, scope)
        finally:
            if context.open_ended and not context.jobs:
                scope.complete = False
                context.launch(scope, is_certain=False)
