"""Parses shell with tree-sitter, and sets aside the lines that break the parse."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from itertools import islice

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.text import Text

_BASH = Language(tree_sitter_bash.language())
_MOST_REPAIRS, _MOST_SUSPECTS = 20, 30
_CLOSERS = {"if": "fi", "for": "done", "while": "done", "until": "done", "case": "esac"}
_KEYWORD = re.compile(rb"\b(fi|done|esac|then|do|else|elif)\b|\}")
_LINE_END = re.compile(rb"[ \t]*[#\n]")
_PLACEHOLDER = re.compile(r"(?<=[= :/])<[A-Za-z][^<>\n]*>(?=[\s/_.:]|$)|\{\{[^{}\n]*\}\}")
# Sound shell that tree-sitter misreads. Each group is hidden from it behind the filler.
_MISPARSED = (
    (re.compile(rb"\$\{\w+:?\?((?:[^{}\n]|\{\w+\})+)\}"), b"x"),
    (re.compile(rb"\$\{\w+(?:\[[@*]\])?([/#%^,@](?:[^{}\n]|\{\w+\})*)\}"), b"#"),
    (re.compile(rb"<<-? ?['\"]?\w+['\"]?( +\d?>&\d)"), b" "),
    (re.compile(rb"\$\{\w+:?[-=]([^{}$`'\"\n]+)\}"), b"x"),
    (re.compile(rb"""(\*"[\w./-]+"\*?)(?= *[|)])"""), b"x"),
    (re.compile(rb"(``)"), b" "),
    (re.compile(rb"\b(\d+#)\$"), b" "),
    (re.compile(rb"(?<!\\)(\\)\n(?=[ \t]*(?:[\n#]|\Z))"), b" "),
)


def parse(text: Text, context: ScriptContext) -> tuple[Node, Text, bool]:
    """Return the tree, the text that its offsets index, and whether all of it was understood."""
    # `<your path>` and `{{ name }}` are left in templates to be filled in.
    text = text.with_unknown(_PLACEHOLDER)
    # One byte for each character, so that the tree's offsets index the text.
    original = re.sub(r"[^\x00-\x7f]", "_", text.chars).encode() + b"\n"
    context.count_steps(10)
    parser, source = Parser(_BASH), _without_misparsed(original)
    source = _with_assignments_apart(source, parser.parse(source).root_node)
    root = parser.parse(source).root_node
    skipped: list[int] = []
    while len(skipped) < _MOST_REPAIRS and (fault := _first_fault(root, source)):
        start, repaired, root = _repair(parser, source, fault, context)
        skipped.append(min(start, len(text) - 1))
        if repaired == source:
            break
        source = repaired
    if skipped:
        _report(text, skipped, _bash_error(original), context)
    return root, text, not skipped


def _without_misparsed(source: bytes) -> bytes:
    hidden = bytearray(source)
    for pattern, filler in _MISPARSED:
        for found in pattern.finditer(source):
            hidden[found.start(1) : found.end(1)] = filler * len(found[1])
    return bytes(hidden)


def _with_assignments_apart(source: bytes, root: Node) -> bytes:
    """tree-sitter can take `A=1 B=2`, alone on a line, for settings of the next line's command."""
    apart = bytearray(source)
    for found in re.finditer(rb" (?=\w+=)", source):
        name = root.descendant_for_byte_range(found.end(), found.end() + 1)
        assignment = name.parent if name else None
        if assignment and assignment.parent and assignment.parent.type == "command":
            ends_line = _LINE_END.match(source, assignment.end_byte)
            if assignment.type == "variable_assignment" and assignment.prev_sibling and ends_line:
                for earlier in assignment.parent.children:
                    if earlier.end_byte <= found.start() and source[earlier.end_byte] == ord(" "):
                        apart[earlier.end_byte] = ord(";")
    return bytes(apart)


def _report(text: Text, skipped: list[int], bash_error: str, context: ScriptContext) -> None:
    """tree-sitter refuses some sound scripts, so only what bash refuses too is called an error."""
    sites = [site for start in skipped if (site := text[start : start + 200].site)]
    if bash_error and sites:
        context.syntax_errors.append((sites.pop(0), _reason(text, skipped[0]) or bash_error))
    if sites:
        more = f", as were {len(sites) - 1} more" if len(sites) > 1 else ""
        context.gap(sites[0], f"could not be parsed and was left out{more}")


def _bash_error(source: bytes) -> str:
    """Ask bash, where there is one. With -n it parses and runs nothing."""
    if not (bash := shutil.which("bash")):
        return ""
    command = [bash, "--noprofile", "--norc", "-O", "extglob", "-n"]
    try:
        result = subprocess.run(command, input=source, capture_output=True, env={}, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    found = re.search(r"unexpected .{1,80}", result.stderr.decode(errors="replace"))
    return (found[0] if found else "bash refuses it") if result.returncode > 0 else ""


def _first_fault(root: Node, source: bytes) -> Node | None:
    node = root
    while not node.is_error and (inner := next((c for c in node.children if c.has_error), None)):
        node = inner
    if root.has_error:
        return node
    for found in _KEYWORD.finditer(source):  # tree-sitter takes a stray one for a program
        word = root.descendant_for_byte_range(*found.span())
        if word and word.text == found[0] and word.parent and word.parent.type == "command_name":
            return word
    return None


def _repair(
    parser: Parser, source: bytes, fault: Node, context: ScriptContext
) -> tuple[int, bytes, Node]:
    """Blank the one line whose removal lets the parse get furthest."""
    best, furthest = None, -1
    for start in dict.fromkeys(islice(_suspects(source, fault), _MOST_SUSPECTS)):
        context.count_steps(len(source) // 200)
        end = source.find(b"\n", start)
        end -= source[start:end].endswith(b"\\")
        if not source[start:end].strip():
            continue
        repaired = source[:start] + b" " * (end - start) + source[end:]
        root = parser.parse(repaired).root_node
        following = _first_fault(root, repaired)
        if following is None:
            return start, repaired, root
        if following.start_byte > furthest:
            best, furthest = (start, repaired, root), following.start_byte
    return best or (fault.start_byte, source, parser.parse(source).root_node)


def _suspects(source: bytes, fault: Node) -> Iterator[int]:
    """Yield the starts of lines that may have caused a fault, the likeliest first."""
    end = source.find(b"\n", fault.end_byte - 1)
    lines = [(m.start(), m[0].decode()) for m in re.finditer(rb"[^\n]+", source[:end])]
    code = [(start, line) for start, line in lines if not line.lstrip().startswith("#")]
    # An open quote swallows lines, so its fault shows only later.
    if fault.has_error:
        yield from [start for start, line in code if _open_quote(line)][: _MOST_SUSPECTS // 2]
    node: Node | None = fault.parent if fault.is_missing else fault
    while node and node.parent:
        yield source.rfind(b"\n", 0, node.start_byte) + 1
        node = node.parent
    yield from (start for start, line in code if start + len(line) >= fault.start_byte)


def _open_quote(line: str) -> bool:
    closed = r"""\\.|"(\\.|[^"\\])*"|'[^']*'|`[^`]*`|\s#.*"""
    return bool(re.search("[\"'`]", re.sub(closed, "", line[:2000])))


def _reason(text: Text, start: int) -> str:
    """Say what is wrong with a line, where bash would only say that the file ends too soon."""
    line = text.chars[start:].partition("\n")[0]
    if _open_quote(line):
        return "a quote is never closed"
    for opener, closer in ("()", "{}"):
        if line.count(opener) > line.count(closer):
            return f"'{opener}' is never closed"
    keyword = (line.split() or [""])[0]
    if keyword in _CLOSERS:
        return f"'{keyword}' is not complete up to its '{_CLOSERS[keyword]}'"
    return ""
