"""The values in a JSON, YAML or TOML document, by dotted key, each with its line."""

import re
from collections.abc import Iterator, Mapping

import rtoml
import yaml

from commsan.model.launch import HOLES, ConfigValues, Written
from commsan.readers.scripts.text import Text
from commsan.readers.source import Unreadable

_DEEPEST = 3
_MOST_KEYS = 5000
_TEMPLATE = re.compile(r"\{\{[^{}\n]*\}\}|\$\{[^{}\n]*\}")
_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|\t)')
_NO_COMMA = re.compile(rf'(?<=[\w"\]}}{HOLES}])\s(?=\s*"[^"\n]*" *:)')
_UNKNOWN_IN_TOML = re.compile(rf"(?m)(?<==)[ \t]*\w*[{HOLES}][\w{HOLES}]*")


def json_values(text: Text) -> ConfigValues:
    """Read JSON as loosely as DeepSpeed does: with comments, and commas too many or too few."""
    text = text.with_unknown(_TEMPLATE)
    source = _STRING_OR_COMMENT.sub(lambda m: " " * len(m[0]) if m[1] else m[0], text.chars)
    # YAML's parser reads JSON too, and unlike JSON's it says where each value stands.
    return _composed(_NO_COMMA.sub(",", source), text, "JSON")


def yaml_values(text: Text) -> ConfigValues:
    text = text.with_unknown(_TEMPLATE)
    return _composed(text.chars, text, "YAML")


def _composed(source: str, text: Text, language: str) -> ConfigValues:
    try:
        root = yaml.compose(source, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = error.problem_mark if isinstance(error, yaml.MarkedYAMLError) else None
        site = text[: mark.index + 1].last_site if mark else None
        raise Unreadable(
            f"is not valid {language}" + (f" at line {site.line}" if site else "")
        ) from None
    values: ConfigValues = {}
    for count, (name, key, node) in enumerate(_entries(root, ())):
        if count > _MOST_KEYS:
            raise Unreadable(f"has over {_MOST_KEYS:,} keys, which is too many for a config")
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            written = text[key.start_mark.index : node.end_mark.index]
            values[name] = _placed(node.value, written)
    return values


def _entries(
    node: yaml.Node | None, path: tuple[str, ...]
) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if isinstance(node, yaml.MappingNode) and len(path) < _DEEPEST:
        for key, value in node.value:
            inner = (*path, key.value if isinstance(key, yaml.ScalarNode) else "")
            name = ".".join(part for part in inner if part != "<<")
            yield name, key, value
            yield from _entries(value, inner)


def toml_values(text: Text) -> ConfigValues:
    """The parser does not say where a value stands, so its key is looked for below its table."""
    text = text.with_unknown(_TEMPLATE)
    try:
        document = rtoml.loads(_UNKNOWN_IN_TOML.sub(lambda m: f'"{m[0].strip()}"', text.chars))
    except rtoml.TomlParsingError as error:
        line = re.search(r" at line \d+", str(error))
        raise Unreadable(f"is not valid TOML{line[0] if line else ''}") from None
    values: ConfigValues = {}
    for table, fields in list(document.items())[:100]:
        header = re.search(rf"(?m)^[ \t]*\[ *\"?{re.escape(table)}\"? *\]", text.chars)
        for key, value in list(fields.items())[:100] if isinstance(fields, Mapping) else ():
            pattern = rf"""(?m)(?:^[ \t]*|^[^#\n]*?[.{{, ])(["']?{re.escape(key)}["']? *=.*)"""
            found = re.compile(pattern).search(text.chars, header.end() if header else 0)
            if found and isinstance(value, str | int | float):
                values[f"{table}.{key}"] = _placed(str(value), text[slice(*found.span(1))])
    return values


def _placed(value: str, written: Text) -> Written:
    """`written` is the key with its value, which in a script may come from other lines."""
    place = written.setting()
    value = re.sub(r"^(\d+)\.0+$", r"\1", value)  # some tools write every number as a float
    return Written(Text.made(value).known, place.site, value, place.origins, place.tentative)
