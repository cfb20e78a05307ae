"""Follows a shell script's statements. Nothing is run: what cannot be decided goes both ways."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from tree_sitter import Node

from commsan.model.config import Setting
from commsan.model.launch import HOLES
from commsan.readers.scripts.commands import CommandReader
from commsan.readers.scripts.conditions import matches, truth
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.scope import Binding, Scope, Words
from commsan.readers.scripts.slurm import apply_directives
from commsan.readers.scripts.syntax import parse
from commsan.readers.scripts.text import UNKNOWABLE, Text, joined
from commsan.readers.scripts.words import Expander

_DEEPEST = 8
_MOST_TURNS = 16
_SKIPS = re.compile(r"\b(continue|break)\b|(?<!\$)\(\(.*[<>%]")
# Files that scripts source to find their programs, and that seldom hold a job's settings.
_ACTIVATES = re.compile(r"(activate|conda\.sh|mamba\.sh|[./]bashrc|profile|init/\w+|modules\.sh)$")


class Shell:
    """Reads shell text for one checked file, however deeply scripts start scripts."""

    def __init__(self, context: ScriptContext) -> None:
        self.context = context
        self.commands = CommandReader(context, self.run)
        self.functions: dict[str, tuple[_Script, Node]] = {}
        self.depth = 0

    def run(self, text: Text, scope: Scope) -> None:
        root, text, whole = parse(text, self.context)
        scope.complete &= whole
        if "fan-out" not in scope.facts:
            apply_directives(text, scope)
        self.enter(_Script(self, Expander(text, root, self.context)), root, scope)

    def enter(self, script: "_Script", node: Node, scope: Scope) -> None:
        if self.depth >= _DEEPEST:
            scope.complete = False
            self.context.gap(script.expand.source(node).site, "is nested too deeply to follow")
            return
        self.depth += 1
        script.visit(node, scope)
        self.depth -= 1


class _Script:
    """Walks one script's syntax tree, and applies each statement to a scope."""

    def __init__(self, shell: Shell, expand: Expander) -> None:
        self.shell, self.context = shell, shell.context
        self.expand = expand

    def visit(self, node: Node, scope: Scope) -> bool | None:
        """Apply a statement to the scope, and return whether it succeeds, if that is certain."""
        if scope.ended:
            return None
        self.context.count_steps()
        match node.type:
            case "command":
                return self._command(node, scope)
            case "redirected_statement":
                self._redirected(node, scope)
            case "variable_assignment":
                self._assign(node, scope)
            case "declaration_command":
                self._declare(node, scope)
            case "unset_command":
                for word in self.expand.words(node.named_children, scope):
                    scope.variables[word.chars] = Binding(())
            case "test_command":
                return truth(node, self.expand, scope)
            case "list":
                return self._list(node, scope)
            case "if_statement":
                self._if(node.children, scope)
            case "case_statement":
                self._case(node, scope)
            case "for_statement":
                self._for(node, scope)
            case "while_statement" | "c_style_for_statement":
                self._loop(node, scope)
            case "function_definition":
                name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
                if name and body:
                    self.shell.functions[self.expand.source(name).chars] = (self, body)
            case "subshell":
                self._each(node.named_children, scope.copy())
            case "pipeline":
                for stage in node.named_children:
                    self.visit(stage, scope.copy())
            case _:
                self._each(node.named_children, scope)
        return None

    def _each(self, nodes: Sequence[Node], scope: Scope) -> bool | None:
        outcomes = [self.visit(n, scope) for n in nodes if n.is_named and n.type != "comment"]
        return outcomes[-1] if outcomes else None

    def _either(self, scope: Scope, *branches: Callable[[Scope], object]) -> None:
        self.context.count_steps(len(scope.variables) * len(branches) // 20)
        paths = [scope.copy() for _ in branches]
        was_certain = "in-branch" not in scope.facts
        for branch, path in zip(branches, paths, strict=True):
            if len(paths) > 1:
                path.facts["in-branch"] = Setting("yes")
            branch(path)
        scope.become_one_of(paths)
        if was_certain:
            scope.facts.pop("in-branch", None)

    def _maybe(self, nodes: Sequence[Node], scope: Scope) -> None:
        self._either(scope, lambda path: None, lambda path: self._each(nodes, path))

    def _list(self, node: Node, scope: Scope) -> bool | None:
        first, *_, second = node.children
        wanted = node.children[1].type == "&&"
        outcome = self.visit(first, scope)
        if outcome is None and (
            not wanted
            or re.match(r"\[|test|grep|!|\(\(|command|which", self.expand.source(first).chars)
        ):
            self._maybe([second], scope)
        elif outcome is None:  # after `cd dir &&`, the rest is meant to happen
            self.visit(second, scope)
        else:
            return self.visit(second, scope) if outcome == wanted else outcome
        return None

    def _if(self, parts: Sequence[Node], scope: Scope) -> None:
        kinds = [part.type for part in parts]
        if "then" not in kinds:
            self._each(parts, scope)
            return
        then = kinds.index("then")
        clauses = [part for part in parts if part.type in ("elif_clause", "else_clause")]
        body = [part for part in parts[then:] if part not in clauses]
        rest = [*clauses[0].children, *clauses[1:]] if clauses else []
        outcome = self._each(parts[:then], scope)
        if outcome is None:
            self._either(scope, lambda p: self._each(body, p), lambda p: self._if(rest, p))
        elif outcome:
            self._each(body, scope)
        else:
            self._if(rest, scope)

    def _case(self, node: Node, scope: Scope) -> None:
        subject = node.child_by_field_name("value") or node
        value = self.expand.value(subject, scope)
        bodies: list[list[Node]] = []
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            fits = {matches(value, self.expand.value(p, scope)) for p in patterns}
            if fits != {False}:
                bodies.append([child for child in item.named_children if child not in patterns])
            if True in fits:
                break
        else:
            bodies.append([])
        self._either(scope, *(partial(self._each, body) for body in bodies))

    def _for(self, node: Node, scope: Scope) -> None:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        if not variable or not body:
            return
        name = self.expand.source(variable)
        values = self.expand.words(node.children_by_field_name("value"), scope)
        listed = all(value.known and not re.search("[*{]", value.chars) for value in values)
        # A sweep skips the combinations that cannot work, by tests that we do not follow.
        listed &= not (values[1:] and _SKIPS.search(self.expand.source(body).chars))
        for value in values if listed and 0 < len(values) <= _MOST_TURNS else [UNKNOWABLE]:
            self._bind(name.chars, (value,), name, scope)
            if value is UNKNOWABLE:
                self._loop(body, scope)
            else:
                self.visit(body, scope)

    def _loop(self, node: Node, scope: Scope) -> None:
        # A counter has its first value on only one turn.
        for name in re.findall(
            r"(\w+)(?:\+\+|--|=\$\(\(|\s*\+=\s*\d)", self.expand.source(node).chars
        ):
            if name in scope.variables:
                scope.variables[name] = scope.variables[name]._replace(items=(UNKNOWABLE,))
        self._maybe(
            node.children if node.type != "c_style_for_statement" else node.children[-1:], scope
        )

    def _bind(self, name: str, items: Words, at: Text, scope: Scope, export: bool = False) -> None:
        old = scope.variables.get(name)
        exported = export or scope.exports_all or bool(old and old.exported)
        scope.variables[name] = Binding(items, at.site, exported)

    def _assign(self, node: Node, scope: Scope, export: bool = False) -> int:
        """Apply an assignment, and return the offset at which it ends."""
        source, value = self.expand.source(node), node.child_by_field_name("value")
        target = re.match(r"(\w+)(\[.*?\])?(\+?)=", source.chars)
        if not target:
            return node.end_byte
        name, subscript, appends = target.groups()
        old = scope.variables.get(name)
        before = () if not appends else old.items if old else (UNKNOWABLE,)
        if value and value.type == "array":
            items, end = (*before, *self.expand.words(value.named_children, scope)), node.end_byte
        else:
            text, end = self.expand.string(node.start_byte + target.end(), scope)
            items = (joined([*before[:1], text]),)
        self._bind(name, (UNKNOWABLE,) if subscript else items, source, scope, export)
        return end

    def _declare(self, node: Node, scope: Scope) -> None:
        parts, end = node.named_children, 0
        switches = " ".join(re.findall(r"^\w+\s+(-\w+)", self.expand.source(node).chars))
        export = "n" not in switches if node.children[0].type == "export" else "x" in switches
        for part in parts:
            if part.type == "variable_assignment":
                end = self._assign(part, scope, export) if part.start_byte >= end else end
                continue
            for word in self.expand.words([part], scope, end):
                name, value = word.partition("=")
                if not name.isidentifier():
                    if word.known is None:
                        scope.complete = False
                        site = self.expand.source(node).site
                        self.context.gap(site, "sets variables whose names could not be worked out")
                elif value is not None:
                    self._bind(name, (value,), word, scope, export)
                elif export or node.children[0].type == "export":
                    old = scope.variables.get(name) or Binding((UNKNOWABLE,), word.site)
                    scope.variables[name] = old._replace(exported=export)

    def _redirected(self, node: Node, scope: Scope) -> None:
        body = node.child_by_field_name("body")
        if not body:
            return
        while body.type == "list":  # tree-sitter hangs `a && b > file` on the whole list
            if not any(child.type == "heredoc_redirect" for child in node.children):
                break
            self.visit(body.children[0], scope)
            body = body.children[-1]
        if body.type != "command":
            self.visit(body, scope)
            return
        redirects = [
            r for c in node.children for r in (c, *c.children) if r.type == "file_redirect"
        ]
        targets = [redirect.children_by_field_name("destination") for redirect in redirects]
        document = self.expand.here_document(node, scope)
        if document and targets and self.expand.source(body).chars == "cat":
            for name in self.expand.words(targets[0][:1], scope):
                if name.chars.strip(HOLES):  # two unknown names need not be one file
                    self.context.written[name.chars] = document.handed_on()
        # tree-sitter takes the words after a redirection for more of its target.
        self._command(body, scope, [word for words in targets for word in words[1:]], document)

    def _command(
        self, node: Node, scope: Scope, more: Sequence[Node] = (), stdin: Text | None = None
    ) -> bool | None:
        prefixes = [child for child in node.children if child.type == "variable_assignment"]
        parts = [c for c in node.children if c not in prefixes and "redirect" not in c.type]
        inner = scope.copy() if prefixes else scope
        end = max((self._assign(prefix, inner, export=True) for prefix in prefixes), default=0)
        words = tuple(self.expand.words([*parts, *more], scope, end))
        if not words:
            self._each(prefixes, scope)
            return None
        name = words[0].chars
        if name in ("true", "false"):
            return None if words[0].is_tentative else name == "true"
        stdin = stdin or self.expand.here_document(node, scope)
        if name in self.shell.functions:
            self._call(words, inner)
        elif not self._builtin(words, scope if name == "read" else inner, stdin):
            self.shell.commands.start(words, inner, stdin, inline=bool(prefixes))
        return None

    def _call(self, words: Words, scope: Scope) -> None:
        script, body = self.shell.functions[words[0].chars]
        code = script.expand.source(body).chars
        own = re.findall(r"(?m)(?:^|[;{])\s*local\s+(?:-\w+\s+)*(\w+)", code)
        hidden = {name: scope.variables.get(name) for name in own}
        outer, scope.positional = scope.positional, words[1:]
        self.shell.enter(script, body, scope)
        scope.positional = outer
        scope.ended &= not re.search(r"\breturn\b", code)
        for name, binding in hidden.items():
            scope.variables.pop(name, None)
            scope.variables |= {name: binding} if binding else {}

    def _builtin(self, words: Words, scope: Scope, stdin: Text | None) -> bool:
        name, *rest = (word.chars for word in words)
        match name:
            case "exit" | "return":
                scope.ended = True
            case "source" | "." if rest:
                self._source(words[1], scope)
            case "eval":
                self.shell.run(joined(words[1:], " "), scope)
                scope.complete &= all(word.known is not None for word in words)
            case "shift":
                scope.positional = None if rest or not scope.positional else scope.positional[1:]
            case "set":
                for switch in re.findall(r"(?:^| )([-+])(?:[a-z]*a|o allexport)", " ".join(rest)):
                    scope.exports_all = switch == "-"
                if "--" in rest:
                    scope.positional = words[rest.index("--") + 2 :]
            case "read" | "mapfile" | "readarray" | "getopts" | "let" | "printf":
                names = re.findall(
                    r"\b[A-Za-z_]\w*", " ".join(rest[:2] if name == "printf" else rest)
                )
                whole = stdin if name == "read" and "-d" in rest else None
                for variable in names if name != "printf" or rest[:1] == ["-v"] else ():
                    self._bind(variable, (whole or UNKNOWABLE,), words[0], scope)
            case "ulimit":
                _limit(words, scope)
            case _:
                return False
        return True

    def _source(self, name: Text, scope: Scope) -> None:
        if _ACTIVATES.search(name.chars):
            return
        if (text := self.context.open(name)) is None:
            scope.complete = False
            self.context.gap(name.last_site, "sources a file that could not be read")
            return
        self.shell.run(text, scope)
        scope.ended = False


def _limit(words: Words, scope: Scope) -> None:
    for switch, value in pairwise(words):
        if re.fullmatch(r"-[SH]*s", switch.chars):
            scope.facts["stack"] = value.setting(switch.site)
        elif re.fullmatch(r"-[SH]*l", switch.chars):
            size = str(int(value.chars) * 1024) if re.fullmatch(r"\d{1,15}", value.chars) else None
            scope.facts["memlock-bytes"] = Setting(size, switch.site)
