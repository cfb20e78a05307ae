"""What a condition depends on, and which way it sends a given rank. Nothing is ever run."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Literal

from commsan.analysis.branches.places import Place, dotted, paths_within
from commsan.model.python_source import last_name, quoted

# What may make ranks differ in a condition: their number, their pipeline stage or their data.
# "settings" and the step are normally the same everywhere.
Subject = Literal["rank", "stage", "data", "unknown", "settings"]

_GLOBAL_RANK = re.compile(r"_?(get_)?(global_|world_|ddp_|my_)?rank(_id)?|process_index")
_ANY_RANK = re.compile(r"(?!.*(lora|low|matrix)_rank)(\w*_)?(rank(_id)?|process_index)|gpu_id")
_LEADER = r"(main|master|chief|leader|primary|coordinator|rank_?(0|zero))"
_IS_GLOBAL_FIRST = re.compile(
    rf"_?(is_{_LEADER}(_(process|rank|worker))?|{_LEADER}_process|master"
    r"|is_(global|world_process)_zero|rank_?(0|zero))"
)
_IS_ONE_OF_FEW = re.compile(
    rf"_?is_(\w+_)?({_LEADER}|root)(_(process|rank|worker|node))?"
    r"|is_local_process_zero|is_\w+_rank"
)
_STAGE = re.compile(r"(\w*_)?((first|last)_stage|(pp|pipeline\w*)_rank|stage_(index|id|idx))")
_LAYOUT = re.compile(r"(get_)?(world(_size)?|size|src|dst|root|last|is_initialized|is_available)")
_DATA = re.compile(
    r"nan|finite|(^|_|is)inf$|loss|metric|acc(uracy)?$|best|score|numel|^(len|any|all|item|sum)$"
    r"|shape|^size$|empty|rand|time|elapsed|exists|isfile|isdir|batch$|label|mask|overflow|norm$"
)
_SETTING = re.compile(
    r"(^|_)(args|config|cfg|conf|opts?|flags|world_size|distributed|ddp|initialized|training"
    r"|steps?|epochs?|iter|iteration|interval|freq|every|idx|i)($|_)"
)
RANK_ONLY_DECORATOR = re.compile(
    rf"_?(\w*_)?({_LEADER}(_process)?_only|(on|only)_(local_)?({_LEADER}|last)(_process)?)"
)

_TYPICAL = 1_000_003  # stands for any of the many ranks that no condition singles out
_MAIN = "__main__"
_UNKNOWN: Any = object()
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
}
_ALIAS_DEPTH, _LARGEST = 2, 200


class Condition:
    """An expression in a function, with its variables traced to where they were set."""

    def __init__(self, test: ast.expr, place: Place) -> None:
        self._test = test
        scopes = (*place.outer, place.path[0])
        self._aliases = {name: value for each in scopes for name, value in _aliases(each).items()}
        nodes = list(self._nodes(test, _ALIAS_DEPTH))
        self._is_small = len(nodes) <= _LARGEST
        self.subject = _subject([_word(node) for node in nodes])
        self._source = place.source
        leaves = self._leaves(test, _ALIAS_DEPTH) if self._is_small else ()
        # What it reads besides the rank and the size of the world.
        self.variables = {w for w in leaves if not _is_about_ranks(w) and not _LAYOUT.fullmatch(w)}

    @property
    def text(self) -> str:
        """As it is written, or nothing if that takes several lines."""
        return self._text(self._test)

    @property
    def rank_text(self) -> str:
        """The part that tests the rank: "rank == 0" of `step == 7 and rank == 0`."""
        parts = self._test.values if isinstance(self._test, ast.BoolOp) else [self._test]
        own = self._about_ranks(parts)
        return self._text(own[0]) if len(own) == 1 else ""

    def _about_ranks(self, parts: list[ast.expr]) -> list[ast.expr]:
        words = ((part, map(_word, self._nodes(part, _ALIAS_DEPTH))) for part in parts)
        return [part for part, each in words if any(map(_is_about_ranks, each))]

    def _text(self, node: ast.expr) -> str:
        if not hasattr(node, "lineno") or node.lineno != node.end_lineno:
            return ""
        line = self._source.line(node.lineno)
        text = line.encode()[node.col_offset : node.end_col_offset].decode(errors="replace")
        return text if text in quoted(line) else ""  # a secret may show only beside its name

    def _leaves(self, node: ast.AST, depth: int) -> Iterator[str]:
        if depth and (alias := self._alias(node)):
            yield from self._leaves(alias, depth - 1)
        elif (word := _word(node)) not in ("", "int"):
            yield word
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._leaves(child, depth)

    def value_on(self, rank: int) -> bool | None:
        """Return what it is on a rank, if the rank's number alone decides that."""
        return _truth(self._value(self._test, rank, _ALIAS_DEPTH)) if self._is_small else None

    def usual_value(self) -> bool | None:
        """Return what its test of the rank is on most ranks, such as False for `rank == 0`."""
        return self.value_on(_TYPICAL)

    def _nodes(self, node: ast.AST, depth: int) -> Iterator[ast.AST]:
        waiting = [node]
        while waiting:
            each = waiting.pop()
            if _asks_if_distributed(each):
                yield ast.Name("distributed")
                continue
            if _asks_if_member(each):
                continue
            yield each
            waiting += ast.iter_child_nodes(each)
            if depth and (alias := self._alias(each)):
                yield from self._nodes(alias, depth - 1)

    def _alias(self, node: ast.AST) -> ast.expr | None:
        return self._aliases.get(dotted(node))

    def _value(self, node: ast.expr, rank: int, depth: int) -> Any:
        def value(child: ast.expr) -> Any:
            return self._value(child, rank, depth)

        match node:
            case ast.Constant(constant):
                return int(constant) if constant in ("0", "1") else constant
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return tuple(map(value, items))
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(value(operand))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.BoolOp(connective, parts):
                if rank == _TYPICAL:
                    parts = self._about_ranks(parts) or parts
                return _joined(list(map(value, parts)), isinstance(connective, ast.Or))
            case ast.Compare(left, [comparison], [right]):
                return _compared(comparison, value(left), value(right))
            case ast.BinOp(left, operation, right) if rank != _TYPICAL:
                return _computed(operation, value(left), value(right))
            case ast.Call(ast.Name("int"), [argument]):
                return value(argument)
        if depth and (alias := self._alias(node)):
            return self._value(alias, rank, depth - 1)
        return _named_value(node, rank)


def _named_value(node: ast.expr, rank: int) -> Any:
    word = _word(node)
    is_in_group = word == "get_rank" and isinstance(node, ast.Call) and (node.args or node.keywords)
    if word == "__name__":
        return _MAIN
    if _IS_GLOBAL_FIRST.fullmatch(word):
        return rank == 0
    if _GLOBAL_RANK.fullmatch(word) and not is_in_group:
        return rank
    # A job that asks for its rank is distributed, and one of its many ranks has many peers.
    if word in ("is_initialized", "is_available"):
        return True
    if rank == _TYPICAL and _IS_ONE_OF_FEW.fullmatch(word):
        return False
    return rank if rank == _TYPICAL and _ANY_RANK.fullmatch(word) else _UNKNOWN


def _word(node: ast.AST) -> str:
    """Return the name that says what an expression is: "rank" for `os.environ["RANK"]`."""
    key = None
    if isinstance(node, ast.Subscript):
        key = node.slice
    elif isinstance(node, ast.Call) and node.args and last_name(node) in ("get", "getenv"):
        key = node.args[0]
    text = key.value if isinstance(key, ast.Constant) else last_name(node)
    return text.lower()[:64] if isinstance(text, str) else ""


def _asks_if_distributed(node: ast.AST) -> bool:
    """`local_rank != -1` is the same on every rank."""
    match node:
        case ast.Compare(_, [_], [ast.UnaryOp(ast.USub()) | ast.Constant(None)]):
            return bool(_ANY_RANK.fullmatch(_word(node.left)))
    return False


def _asks_if_member(node: ast.AST) -> bool:
    """`rank in members` normally lets all the members of a group make its call."""
    match node:
        case ast.Compare(_, [ast.In() | ast.NotIn()], [ast.Name() | ast.Attribute() | ast.Call()]):
            return bool(_ANY_RANK.fullmatch(_word(node.left)))
    return False


def _is_about_ranks(word: str) -> bool:
    patterns = (_ANY_RANK, _IS_GLOBAL_FIRST, _IS_ONE_OF_FEW, _STAGE)
    return any(pattern.fullmatch(word) for pattern in patterns)


def _subject(words: list[str]) -> Subject:
    if about_ranks := list(filter(_is_about_ranks, words)):
        return "stage" if all(map(_STAGE.fullmatch, about_ranks)) else "rank"
    if any(_DATA.search(word) for word in words):
        return "data"
    return "settings" if any(_SETTING.search(word) for word in words) else "unknown"


@lru_cache(maxsize=256)
def _aliases(scope: ast.AST) -> dict[str, ast.expr]:
    """Return the variables that a function sets just once, to a condition or to the rank."""
    values: dict[str, ast.expr | None] = {}
    for *_, parent, node in paths_within((scope,)):
        if isinstance(getattr(node, "ctx", None), ast.Store) and (name := dotted(node)):
            is_plain = isinstance(parent, (ast.Assign, ast.AnnAssign)) and name not in values
            values[name] = getattr(parent, "value", None) if is_plain else None
    return {name: value for name, value in values.items() if value and _is_worth_tracing(value)}


def _is_worth_tracing(value: ast.expr) -> bool:
    match value:
        case ast.Call(ast.Name("int"), [argument]):
            value = argument
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
            return True
    return _is_about_ranks(_word(value))


def _truth(value: Any) -> bool | None:
    return None if value is _UNKNOWN else bool(value)


def _negated(value: Any) -> Any:
    return value if value is _UNKNOWN else not value


def _joined(values: list[Any], decisive: bool) -> Any:
    """Return `or` of some values if True is `decisive`, and else their `and`."""
    truths = set(map(_truth, values))
    return decisive if decisive in truths else _UNKNOWN if None in truths else not decisive


def _compared(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(comparison, (ast.NotEq, ast.NotIn)):
        plain = ast.Eq() if isinstance(comparison, ast.NotEq) else ast.In()
        return _negated(_compared(plain, left, right))
    if isinstance(comparison, ast.In) and isinstance(right, tuple):
        return _joined([_compared(ast.Eq(), left, each) for each in right], True)
    if isinstance(comparison, ast.Eq):
        if isinstance(left, tuple) and isinstance(right, tuple):
            pairs = zip(left, right, strict=False)
            return _joined([_compared(comparison, *pair) for pair in pairs], False)
        if left == right == _MAIN:
            return True
        if _TYPICAL in (left, right):
            return False
    compare = _COMPARISONS.get(type(comparison))
    are_numbers = isinstance(left, int) and isinstance(right, int)
    return compare(left, right) if compare and are_numbers else _UNKNOWN


def _computed(operation: ast.operator, left: Any, right: Any) -> Any:
    compute = _ARITHMETIC.get(type(operation))
    are_numbers = isinstance(left, int) and isinstance(right, int)
    return compute(left, right) if compute and are_numbers and right else _UNKNOWN
