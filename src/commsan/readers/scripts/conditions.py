"""Decides a shell's tests, where all that they read is certain."""

import operator
from collections.abc import Callable
from fnmatch import fnmatchcase

from tree_sitter import Node

from commsan.readers.scripts.scope import Scope
from commsan.readers.scripts.text import Text
from commsan.readers.scripts.words import Expander, integer

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def truth(node: Node, expand: Expander, scope: Scope) -> bool | None:
    """Decide a test such as `[ "$A" = 1 ]`."""
    parts = node.children
    if node.type in ("test_command", "parenthesized_expression") and len(parts) == 3:
        return None if parts[0].type == "((" else truth(parts[1], expand, scope)
    if node.type == "unary_expression" and len(parts) == 2:
        test = expand.source(parts[0]).chars
        value = expand.value(parts[1], scope).certain
        return None if value is None or test not in ("-z", "-n") else bool(value) == (test == "-n")
    if node.type != "binary_expression" or len(parts) != 3:
        return None
    test = expand.source(parts[1]).chars
    if test in ("&&", "||"):
        sides = {truth(parts[0], expand, scope), truth(parts[2], expand, scope)}
        decisive = test == "||"
        return decisive if decisive in sides else None if None in sides else not decisive
    if any(part.type.endswith("ary_expression") for part in parts):
        return None
    left, right = (expand.value(part, scope) for part in parts[::2])
    if test in ("=", "==", "!="):
        same = matches(left, right)
        return None if same is None else same == (test != "!=")
    a, b = integer(left), integer(right)
    compare = _COMPARISONS.get(test)
    return None if a is None or b is None or compare is None else compare(a, b)


def matches(value: Text, pattern: Text) -> bool | None:
    if pattern.chars == "*":
        return True
    if value.certain is None or pattern.certain is None:
        return None
    return fnmatchcase(value.chars, pattern.chars)
