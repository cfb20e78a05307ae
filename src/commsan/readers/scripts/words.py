"""Expands shell words as far as that can be done without running anything.

tree-sitter says where each word starts. Its view inside a word drops some escapes and splits at
others, so quotes and parameters are read here, from the text.
"""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from tree_sitter import Node

from commsan.model.launch import CALLERS_WORDS, UNKNOWN
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.outside import OWN_INDEXES, hole_for_command, hole_for_variable
from commsan.readers.scripts.scope import Binding, Scope
from commsan.readers.scripts.text import NOTHING, Text, joined

_NODE_COUNTS = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
_PLAIN = re.compile(r"[^\s\\'\"$`;&|<>()]+")
_SINGLE_QUOTES = re.compile(r"(?s)'[^']*'|\$'(?:\\.|[^'\\])*'")
_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!-])")
_PARAMETER = re.compile(r"\$\{(\w+|[@*])(?:\[([@*]|[0-9]{1,6})\])?(?:(:?[-=+?])|\})")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: int(a / b),
    "%": lambda a, b: a - b * int(a / b),
    "<<": lambda a, b: a << min(b, 64),
    "**": lambda a, b: int(a ** min(b, 64)),
}

# A piece of a word is kept whole, split at its blanks, or starts a new word, as array items do.
_Piece = tuple[Text, Literal["whole", "split", "next"]]
_Within = Literal["word", "operand", "quotes", "document"]


class _Number(NamedTuple):
    """A result of arithmetic. It is tentative where a default went into it."""

    value: int
    is_tentative: bool


class Expander:
    """Expands the nodes of one parsed text."""

    def __init__(self, text: Text, root: Node, context: ScriptContext) -> None:
        self.text, self.root, self.context = text, root, context

    def source(self, node: Node) -> Text:
        return self.text[node.start_byte : node.end_byte]

    def string(self, start: int, scope: Scope) -> tuple[Text, int]:
        """Expand one word without splitting it, as an assignment does, and say where it ends."""
        pieces, end = self._scan(start, len(self.text), "word", scope)
        return _as_string(pieces), end

    def value(self, node: Node, scope: Scope) -> Text:
        """Expand the word that starts at a node, without splitting it."""
        text, _ = self.string(node.start_byte, scope)
        return text

    def words(self, nodes: Iterable[Node], scope: Scope, end: int = 0) -> list[Text]:
        """Expand the words that start at these nodes, from offset `end` on."""
        words: list[Text] = []
        for node in nodes:
            if node.type == "process_substitution":
                words.append(self._hole(node.start_byte))
            elif node.type != "comment" and node.start_byte >= end:
                pieces, end = self._scan(node.start_byte, len(self.text), "word", scope)
                words += _as_words(pieces)
        self.context.count_steps(sum(len(word) + 10 for word in words) // 100)
        return words

    def here_document(self, statement: Node, scope: Scope) -> Text | None:
        for redirect in statement.children:
            if redirect.type == "herestring_redirect" and redirect.named_children:
                return self.value(redirect.named_children[-1], scope)
            parts = {child.type: child for child in redirect.children}
            if (body := parts.get("heredoc_body")) and (start := parts.get("heredoc_start")):
                if re.search(r"""['"\\]""", self.source(start).chars):
                    return self.source(body)
                return _as_string(self._scan(body.start_byte, body.end_byte, "document", scope)[0])
        return None

    def _hole(self, at: int, kind: str = UNKNOWN) -> Text:
        return Text.made(kind, self.text[at : at + 1].site)

    def _scan(self, at: int, end: int, within: _Within, scope: Scope) -> tuple[list[_Piece], int]:
        chars, end = self.text.chars, min(end, len(self.text))
        quoted = within in ("quotes", "document")
        pieces: list[_Piece] = []
        while at < end:
            char, following = chars[at], chars[at + 1 : at + 2]
            if plain := _PLAIN.match(chars, at, end):
                pieces.append((self.text[at : plain.end()], "whole"))
                at = plain.end()
            elif char == "\\":
                escapes = not quoted or following in ("$`\\" if within == "document" else '$`\\"')
                if following not in ("\n", ""):
                    pieces.append((self.text[at + escapes : at + 2], "whole"))
                at += 2
            elif char == '"' and within == "quotes":
                return pieces, at + 1
            elif char == '"' and not quoted:
                inner, after = self._scan(at + 1, end, "quotes", scope)
                is_list = chars[at:after].endswith(('@"', '@}"', '@]}"'))
                pieces += inner or ([] if is_list else [(NOTHING, "whole")])
                at = after
            elif not quoted and (raw := _SINGLE_QUOTES.match(chars, at, end)):
                escaped = char == "$" and "\\" in raw[0]
                inside = self.text[at + 1 + (char == "$") : raw.end() - 1]
                pieces.append((self._hole(at) if escaped else inside, "whole"))
                at = raw.end()
            elif char in "$`":
                inner, at = self._expansion(at, end, quoted, scope)
                pieces += inner
            elif within == "word":
                break
            else:
                pieces.append((self.text[at : at + 1], "whole" if quoted else "split"))
                at += 1
        return pieces, at

    def _expansion(self, at: int, end: int, quoted: bool, scope: Scope) -> tuple[list[_Piece], int]:
        chars = self.text.chars
        if chars.startswith(("$(", "`"), at):
            value, after = self._substitution(at, end, scope)
            return _pieces([value], quoted), after
        if simple := _NAME.match(chars, at, end):
            items = self._lookup(simple[1], None, scope)
            items = [self._outside(simple[1], at, scope)] if items is None else items
            return _pieces(items, quoted), simple.end()
        if not chars.startswith("${", at):
            return [(self.text[at : at + 1], "whole")], at + 1
        after = _closing(chars, at + 1, end, "{}")
        if not (found := _PARAMETER.match(chars, at, after)):
            self.context.used.update(re.findall(r"\w+", chars[at:after]))
            return [(self._hole(at), "whole")], after
        name, index, action = found[1], found[2], found[3] or "?"
        items = self._lookup(name, index, scope)
        is_set = items is not None and any(items if ":" in action else [items])
        if "+" in action:
            if items is None or any(item.known is None for item in items):
                return [(self._hole(at), "whole")], after
            if not is_set:
                return [], after
        elif items is None and ("?" in action or name in (*OWN_INDEXES, *_NODE_COUNTS)):
            return [(self._outside(name, at, scope), "whole")], after
        elif is_set or "?" in action:
            return _pieces(items or [], quoted), after
        other = self._scan(found.end(), after - 1, "operand", scope)[0]
        if items is None:  # an empty default says only that the caller need not give a value
            other = [(text.tentative(), how) for text, how in other if text]
            other = other or [(self._hole(at), "whole")]
        if "=" in action:
            site = self._hole(at).site
            scope.variables[name] = Binding((_as_string(other),), site, scope.exports_all)
        return [(t, "whole" if quoted and how == "split" else how) for t, how in other], after

    def _substitution(self, at: int, end: int, scope: Scope) -> tuple[Text, int]:
        token = self.root.descendant_for_byte_range(at, at + 1)
        node = token.parent if token and token.type in ("$(", "$((", "`") else None
        if node is None or node.end_byte <= at + 1:
            chars = self.text.chars
            after = chars.find("`", at + 1) + 1 if chars[at] == "`" else 0
            return self._hole(at), after or _closing(chars, at + 1, end, "()")
        source, inner = self.source(node).chars, node.named_children
        self.context.used.update(re.findall(r"\$\{?(\w+)", source))
        value = None
        if inner and node.type == "arithmetic_expansion":
            value = self._computed(at, self._number(inner[0], scope))
        elif len(inner) == 1 and re.match(r"\s*(\$\(|`)\s*expr\s", source):
            value = self._computed(at, _expr(self.words(inner[0].children[1:], scope)))
        elif inner and re.match(r"\s*\$\(\s*cat\s*<<", source):
            value = self.here_document(inner[0], scope)
        return value or self._hole(at, hole_for_command(source, scope)), node.end_byte

    def _computed(self, at: int, number: _Number | None) -> Text | None:
        if number is None:
            return None
        text = Text.made(str(number.value), self._hole(at).site)
        return text.tentative() if number.is_tentative else text

    def _lookup(self, name: str, index: str | None, scope: Scope) -> list[Text] | None:
        """Return a variable's items, or None where its value comes from outside the script."""
        self.context.used.add(name)
        if name in ("@", "*") or re.fullmatch("[1-9][0-9]?", name):
            if scope.positional is None:
                return None
            items, index = scope.positional, str(int(name) - 1) if name.isdigit() else "@"
        elif binding := scope.variables.get(name):
            items = binding.items
        else:
            return None
        if index in ("@", "*"):
            return list(items)
        position = int(index or 0)
        # An unknown item may stand for any number of them.
        holes = [item for item in items[:position] if item.chars in (UNKNOWN, CALLERS_WORDS)]
        return holes[:1] or list(items[position : position + 1])

    def _outside(self, name: str, at: int, scope: Scope) -> Text:
        return self._hole(at, hole_for_variable(name, scope))

    def _number(self, node: Node, scope: Scope) -> _Number | None:
        parts = node.children
        if node.type == "parenthesized_expression" and len(parts) == 3:
            return self._number(parts[1], scope)
        if node.type == "binary_expression" and len(parts) == 3:
            left, right = self._number(parts[0], scope), self._number(parts[2], scope)
            return _combined(left, parts[1].type, right)
        if node.type == "variable_name":
            return _number_in(joined(self._lookup(self.source(node).chars, None, scope) or ()))
        pieces, _ = self._scan(node.start_byte, node.end_byte, "operand", scope)
        return _number_in(_as_string(pieces))


def integer(text: Text) -> int | None:
    return int(text.chars) if re.fullmatch(r"0|[1-9][0-9]{0,17}", text.certain or "") else None


def _number_in(text: Text) -> _Number | None:
    value = integer(Text.made(text.chars))
    return None if value is None else _Number(value, text.is_tentative)


def _combined(left: _Number | None, sign: str, right: _Number | None) -> _Number | None:
    apply = _ARITHMETIC.get(sign)
    if not apply or left is None or right is None or right.value < (sign in ("/", "%")):
        return None
    value = apply(left.value, right.value)
    return _Number(value, left.is_tentative or right.is_tentative) if abs(value) < 2**63 else None


def _expr(words: list[Text]) -> _Number | None:
    """Work out `expr` with one operator."""
    if len(words) != 3 or len(words[1]) != 1:
        return None
    return _combined(_number_in(words[0]), words[1].chars, _number_in(words[2]))


def _closing(chars: str, at: int, end: int, pair: str) -> int:
    """Return the offset after the bracket that closes the one at `at`."""
    depth = 0
    for found in re.compile(rf"\\.|[{pair}]").finditer(chars, at, end):
        depth += (found[0] == pair[0]) - (found[0] == pair[1])
        if depth <= 0:
            return found.end()
    return end


def _pieces(items: list[Text], quoted: bool) -> list[_Piece]:
    pieces: list[_Piece] = []
    for item in items:
        pieces += [(NOTHING, "next")] if pieces else []
        pieces.append((item, "whole" if quoted else "split"))
    return pieces


def _as_string(pieces: list[_Piece]) -> Text:
    return joined(Text.made(" ") if how == "next" else text for text, how in pieces)


def _as_words(pieces: list[_Piece]) -> list[Text]:
    words: list[list[Text]] = [[]]
    for text, how in pieces:
        if how == "whole":
            words[-1].append(text)
            continue
        for part in text.split(r"\s+|\S+") if how == "split" else [Text.made(" ")]:
            if part.chars.isspace():
                words.append([])
            else:
                words[-1].append(part)
    return [joined(parts) for parts in words if parts]
