"""DeepSpeed's, accelerate's and torchtitan's own files, given alone or named by a command."""

import re
from collections.abc import Iterator
from pathlib import Path

from commsan.model.launch import HOLES, ConfigKind, ConfigValues, shape_of
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.keys import json_values, toml_values, yaml_values
from commsan.readers.scripts.scope import Scope, Words
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable

_FOLDERS_ABOVE = 4  # scripts name their configs from the root of the project
_OF_DEEPSPEED = (
    r"\b(train_micro_batch_size_per_gpu|zero_optimization|steps_per_print|wall_clock_breakdown)"
    r'"? *:|"(fp|bf|bfloat)16" *:\s*\{|"optimizer" *:\s*\{\s*"type" *: *"\w+",\s*"params"'
    r'|\A\s*\{(\s*"(train_batch_size|gradient_accumulation_steps)" *: *"?\w+"?,?){1,2}\s*\}'
)
# What only each kind of file has. Many trainers' configs have a `train_batch_size` of their own.
CONFIG_MARKS: dict[ConfigKind, re.Pattern[str]] = {
    "accelerate": re.compile(
        r"""(?m)(^|^ *\{? *"|, *")(compute_environment|distributed_type|num_machines)"? *:"""
    ),
    "deepspeed": re.compile(_OF_DEEPSPEED),
    "torchtitan": re.compile(
        r"(?m)^[ \t]*\[parallelism\]|^[^#\n]{0,200}_parallel(_shard|_replicate)?_degree *="
    ),
}
_SUFFIXES: dict[ConfigKind, tuple[str, ...]] = {
    "accelerate": (".yaml", ".yml", ".json"),
    "deepspeed": (".json", ".hjson", ".jsonc"),
    "torchtitan": (".toml",),
}
_STARTS: dict[ConfigKind, str] = {
    "accelerate": r"---|\{|\w+:",
    "deepspeed": r"\{",
    "torchtitan": r"\[[\w.]+\]",
}
_OPTIONS: dict[ConfigKind, re.Pattern[str]] = {
    "accelerate": re.compile(r"--config([-_]file)?"),
    "deepspeed": re.compile(r"--(deepspeed|(deepspeed|ds)[-_]config([-_](file|path))?)"),
    "torchtitan": re.compile(r"--job\.config[-_]file"),
}


def kind_of_config(name: str, text: Text) -> ConfigKind | None:
    """`name` is the file's own, in lower case. A script that writes a config is not one."""
    first = re.search(r"(?m)^[ \t]*(?!#|//)(\S.*)", text.chars)
    for kind, marks in CONFIG_MARKS.items():
        fits = name.endswith(_SUFFIXES[kind]) or (first and re.match(_STARTS[kind], first[1]))
        is_script = name.endswith((".sh", ".py")) or text.chars.startswith("#!")
        is_manifest = re.search(r"""(?m)^(apiVersion|services|run):|"apiVersion" *:""", text.chars)
        if fits and not is_script and not is_manifest and marks.search(text.chars):
            return kind
    return None


def read_config(kind: ConfigKind, text: Text, context: ScriptContext) -> None:
    """Record a file that was given alone, as a launch of which nothing else is known."""
    files: dict[ConfigKind, ConfigValues | None] = {kind: _values(kind, text)}
    _add_accelerates_deepspeed(files, context)
    context.launch(Scope(complete=False), files=files)


def named_configs(words: Words, context: ScriptContext) -> dict[ConfigKind, ConfigValues | None]:
    """Read the files that a command's options name."""
    files = {kind: _open(kind, name, context) for kind, name in dict(_names(words)).items()}
    _add_accelerates_deepspeed(files, context)
    return files


def _names(words: Words) -> Iterator[tuple[ConfigKind, Text]]:
    in_accelerate = False
    for index, word in enumerate(words):
        if re.fullmatch(r"(.*/)?accelerate(-launch|\.commands\.\w+)?", word.chars):
            in_accelerate = True
        elif word.chars.endswith(".py") or _is_module(words, index):
            in_accelerate = False
        option, value = word.partition("=")
        if value is None:
            value = words[index + 1] if index + 1 < len(words) else Text()
        for kind, pattern in _OPTIONS.items():
            # `--deepspeed` is also a switch, and some trainers give it the name of a preset.
            is_file = kind != "deepspeed" or value.chars.endswith(_SUFFIXES[kind])
            is_file |= value.chars.startswith(("/", "./")) and option != "--deepspeed"
            if pattern.fullmatch(option) and is_file and (kind != "accelerate" or in_accelerate):
                in_accelerate &= kind != "accelerate"
                yield kind, value


def _is_module(words: Words, index: int) -> bool:
    return words[index - 1].chars in ("-m", "--module") and not words[index].chars.startswith("-")


def _add_accelerates_deepspeed(
    files: dict[ConfigKind, ConfigValues | None], context: ScriptContext
) -> None:
    named = (files.get("accelerate") or {}).get("deepspeed_config.deepspeed_config_file")
    if named and "deepspeed" not in files:
        files["deepspeed"] = _open("deepspeed", Text.made(shape_of(named), named.site), context)


def _open(kind: ConfigKind, name: Text, context: ScriptContext) -> ConfigValues | None:
    text = context.open(name, _FOLDERS_ABOVE) or _beside(name, context)
    if text is None:
        if name.chars.strip(HOLES):
            context.gap(name.last_site, "names a config that could not be read")
        return None
    if text.site and not context.as_written(name):
        context.configs.add(Path(text.site.file).resolve())
    try:
        return _values(kind, text.tentative() if name.is_tentative else text)
    except Unreadable as error:
        context.gap(name.last_site, f"names a config that {error}")
        return None


def _beside(name: Text, context: ScriptContext) -> Text | None:
    """Look beside the script for the end of an absolute path, which may be a container's."""
    for slash in re.finditer("/", name.chars) if name.chars.startswith("/") else ():
        if text := context.open(name[slash.end() :]):
            return text.tentative()
    return None


def _values(kind: ConfigKind, text: Text) -> ConfigValues:
    if kind == "torchtitan":
        return toml_values(text)
    is_json = kind == "deepspeed" or text.chars.lstrip().startswith("{")
    return json_values(text) if is_json else yaml_values(text)
