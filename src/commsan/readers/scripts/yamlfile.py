"""YAML as nodes that keep their lines. Nothing in it is ever constructed."""

import re
from collections.abc import Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from commsan.model.launch import UNKNOWN
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.text import NOTHING, Text, joined
from commsan.readers.source import Unreadable

_MOST_REPAIRS = 10
_TEMPLATE_LINE = re.compile(r"(?m)^[ \t]*(\{\{.*\}\}|\{%.*%\})[ \t]*$")
_TEMPLATE_VALUE = re.compile(r"\$?\{\{.*?\}\}")


class YamlFile:
    """A file's YAML documents, with templates and lines that do not parse left out."""

    def __init__(self, text: Text, context: ScriptContext) -> None:
        self.context = context
        self.lines = text.split(r"[^\n]*\n|[^\n]+")
        source = _TEMPLATE_VALUE.sub(UNKNOWN, _TEMPLATE_LINE.sub("", text.chars))
        self.is_template = source != text.chars
        self.documents = self._compose(re.sub("[\x85\u2028\u2029]", " ", source).split("\n"))

    def _compose(self, lines: list[str]) -> list[Node]:
        for _ in range(_MOST_REPAIRS):
            self.context.count_steps(len(lines))
            try:
                return [
                    node for node in yaml.compose_all("\n".join(lines), yaml.SafeLoader) if node
                ]
            except yaml.MarkedYAMLError as error:
                # An open quote or bracket is at fault where it opens; all else, where it is met.
                opened = re.search("flow|quoted|simple key", error.context or "")
                mark = error.context_mark if opened else error.problem_mark
                row = min(mark.line if mark else 0, len(self.lines) - 1)
                site = self.lines[row].site
                if site and not self.is_template and not self.context.syntax_errors:
                    self.context.syntax_errors.append((site, error.problem or "it is not YAML"))
                else:
                    self.context.gap(site, "could not be parsed, and was left out")
                lines[row] = ""
            except yaml.YAMLError:
                break
        raise Unreadable("is not valid YAML")

    def text(self, node: Node | None, *path: str) -> Text:
        """Return a scalar, with each of its words placed on the line where it stands."""
        node = self.at(node, *path)
        if not isinstance(node, ScalarNode):
            return NOTHING
        row = node.start_mark.line + (node.style in ("|", ">"))
        last = min(node.end_mark.line, len(self.lines) - 1)
        row, column, parts = min(row, last), 0, []
        for word in re.findall(r"\s*\S+|\s+", node.value):
            for candidate in range(row, last + 1):
                found = self.lines[candidate].chars.find(
                    word.strip(), column if candidate == row else 0
                )
                if found >= 0:
                    row, column = candidate, found + len(word.strip())
                    break
            parts.append(Text.made(word, self.lines[row].site))
        return joined(parts)

    def fields(self, node: Node | None, depth: int = 0) -> dict[str, Node]:
        """Return a mapping's values by key, with those that `<<` merges in."""
        fields: dict[str, Node] = {}
        self.context.count_steps()
        for key, value in node.value if isinstance(node, MappingNode) and depth < 8 else ():
            if key.value == "<<":
                for merged in items(value):
                    fields = self.fields(merged, depth + 1) | fields
            elif isinstance(key, ScalarNode):
                fields[key.value] = value
        return fields

    def at(self, node: Node | None, *path: str) -> Node | None:
        for key in path:
            node = self.fields(node).get(key)
        return node


def items(node: Node | None) -> list[Node]:
    """Return a list's items; anything else is a list of one."""
    return list(node.value) if isinstance(node, SequenceNode) else [node] if node else []


def mappings(root: Node) -> Iterator[MappingNode]:
    """Yield each mapping once, in the order of the file, however many aliases name it."""
    seen, pending = set(), [root]
    while pending:
        node = pending.pop()
        if id(node) not in seen and not isinstance(node, ScalarNode):
            seen.add(id(node))
            if isinstance(node, MappingNode):
                yield node
                pending += [value for _, value in reversed(node.value)]
            else:
                pending += reversed(node.value)
