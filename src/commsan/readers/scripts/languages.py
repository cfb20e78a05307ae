"""Which language a file is in. Almost any text parses as shell, so that is never the default."""

import re
from typing import Literal

from commsan.readers.scripts.commands import starts_program
from commsan.readers.scripts.dockerfile import HERE_DOCUMENT, is_dockerfile
from commsan.readers.scripts.envfile import EnvLine, env_lines
from commsan.readers.scripts.manifests import is_yaml
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable

# "sourced" is a file of variables with shell in it, and all that it assigns is meant for the job.
Language = Literal["shell", "sourced", "variables", "dockerfile", "yaml"]

_SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_ENV_NAME = re.compile(r"(^|[._-])(dot)?env(rc|file|vars)?($|[._-])|^environment$|nccl.*\.conf$")
_INTERPRETER = re.compile(r"#!\s*(?:\S*/)?(?:env\s+(?:-\S+\s+)*)?(?:\S*/)?(\w+)")
_DIRECTIVE = re.compile(r"(?m)^#(SBATCH|PBS|BSUB) ")
_OTHER_LANGUAGES = {
    "Markdown": r"^ *```",
    "Python": r"^(import \w[\w.]*( as \w+)?$|from [\w.]+ import |def \w+\(.*:$)",
    "a Makefile": r"^[\w./%-]+:([^=\n].*)?\n\t",
    "an Apptainer definition": r"^%(post|environment|runscript)\b",
    "TOML or INI": r"^\[[\w.-]+\]$",
    "a csh script": r"^[ \t]*setenv \w",
    "a fish script": r"^[ \t]*set -g?x [A-Z]",
    "PowerShell": r"^[ \t]*\$[Ee]nv:\w",
    "a batch file": r"^(@echo off|(set|SET) \"?[A-Z_]+=)",
}
_SHELL_WORD = re.compile(
    r"(if|then|elif|else|fi|for|while|until|do|done|case|esac|function|source|\.|set|unset|export"
    r"|declare|local|readonly|eval|exit|return|shift|trap|ulimit|module|ml|pip3?|\[\[?);?"
    r"|[\"']?[$/~].*|\.\.?/.*|--?\w.*|[{})\"]|;;|\w+\(\).*|\w+\+=.*"
)
# An array, a continued line or a second statement, none of which a file of variables has.
_SHELL_VALUE = re.compile(r"^\((.*\))?$|(^|\s)\\$|(;|&&)\s*export\s|^\S*\s+[A-Z_][A-Z_0-9]*=")


def language_of(name: str, text: Text) -> Language:
    """`name` is the file's own, in lower case. Raises `Unreadable` for any other language."""
    if name.endswith((".py", ".ipynb")):
        raise _other("Python")
    if found := _INTERPRETER.match(text.chars):
        if not re.fullmatch(r"(ba|z|da|k|a)?sh|sbatch|srun", found[1]):
            raise _other("Python" if "python" in found[1] else f"a {found[1]} script")
        return "shell"
    if name.endswith(_SHELL_SUFFIXES):
        return "shell"
    if is_dockerfile(name, text):
        return "dockerfile"
    if is_yaml(name, text):
        return "yaml"
    if _DIRECTIVE.search(text.chars):
        return "shell"
    return _by_lines(bool(_ENV_NAME.search(name)), text.without(HERE_DOCUMENT))


def _by_lines(has_env_name: bool, text: Text) -> Language:
    lines = list(env_lines(text))
    shell = sum(map(_is_shell, lines))
    settings = [line for line in lines if line.value is not None and not _is_shell(line)]
    if has_env_name and settings:
        return "sourced" if shell else "variables"
    for language, pattern in _OTHER_LANGUAGES.items():
        if re.search(pattern, text.chars, re.MULTILINE):
            raise _other(language)
    # Configuration files and prose have `name = value` and `Name: value` too, but not in capitals.
    variables = [line for line in lines if line.name.isupper() and not _is_shell(line)]
    assignments = sum(bool(re.match(r"\s*(export\s+)?\w+=", s.source.chars)) for s in settings)
    if not shell and 2 * len(variables) >= len(lines) and not _is_script(lines):
        return "variables"
    if 2 * (shell + assignments) >= len(lines):
        return "sourced" if has_env_name else "shell"
    raise Unreadable(
        "is not a shell script, a Dockerfile, a YAML job or a file of variables; "
        "if it is a script, begin it with #!/bin/bash"
    )


def _is_shell(line: EnvLine) -> bool:
    if line.value is not None:
        return not line.quote and bool(_SHELL_VALUE.search(line.value.chars))
    word = line.source.split()[0]
    return bool(_SHELL_WORD.fullmatch(word.chars)) or starts_program(word)


def _is_script(lines: list[EnvLine]) -> bool:
    """`A=b c` is a value with a space, or the command c. A script ends by starting a program."""
    words = [line.value.split() if line.value and not line.quote else [] for line in lines]
    if words and words[-1][1:] and not starts_program(words[-1][0]):
        following = words[-1][1]
        if starts_program(following) or following.chars.startswith(("./", "$")):
            return True
    exports = any(line.source.chars.split()[0] == "export" for line in lines)
    return exports and not any(each[1:] and "$(" not in each[0].chars for each in words)


def _other(language: str) -> Unreadable:
    if language == "Python":
        return Unreadable("is Python; give the script that launches it")
    return Unreadable(f"is {language}, which check does not read; run `commsan check` in the job")
