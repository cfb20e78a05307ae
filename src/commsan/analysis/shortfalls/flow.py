"""Follows made-up values through the source of one function. Nothing is ever run."""

import ast
from collections.abc import Iterable, Mapping

from commsan.analysis.branches.places import SCOPES, block, dotted
from commsan.analysis.shortfalls import taint
from commsan.analysis.shortfalls.taint import CLEAN, Known, Taint, derived, either, held, whole
from commsan.model.python_source import last_name

Names = dict[str, Known]  # by dotted name

_STORES = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ROUNDS = 8  # of a loop; each carries a value through one more variable
_STEPS = 200_000  # bounds the time that deeply nested loops can take


class Flow:
    """What depends on made-up values in a function, given the expressions that yield them."""

    def __init__(self, scope: ast.AST, sources: Mapping[ast.AST, Known], names: Names) -> None:
        """`names` are tainted as the function begins."""
        self.taints: dict[ast.AST, Taint] = {}  # of every expression that has one
        self.branches: dict[ast.AST, ast.AST] = {}  # each choice, to the test that decides it
        self.returned: Known = CLEAN
        self.attributes: Names = {}  # those of `self`, which outlast the call
        self._sources, self._names = sources, dict(names)
        self._at_jumps: Names = {}  # as they were at a `break` or a `continue`
        self._in_try: Names = {}
        self._guards = self._steps = 0
        try:
            if isinstance(scope, ast.Lambda):
                self.returned = self._value(scope.body)
            else:
                self._run(block(scope, "body"))
        except RecursionError:
            return  # what has been found so far still holds

    def taint_of(self, nodes: Iterable[ast.AST]) -> Taint:
        return taint.union(self.taints.get(node, CLEAN) for node in nodes)

    def _run(self, statements: Iterable[ast.AST]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                known = self._stored(value)
                for target in targets:
                    self._assign(target, known)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._stored(value))
            case ast.AugAssign(target, _, value):
                self._assign(target, either(self._value(target), self._stored(value)))
            case ast.Return(ast.expr() as value):
                self.returned = either(self.returned, self._stored(value))
            case ast.Assert(test):
                self._test(node, test)
            case ast.If(test, body, orelse):
                self._arms(self._test(node, test), [body, orelse])
            case ast.Match(subject, cases):
                self._arms(self._test(node, subject), [[], *(case.body for case in cases)])
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.Break() | ast.Continue():
                self._at_jumps = merged(self._at_jumps, self._names)
            case _ if hasattr(node, "handlers"):
                self._try(node)
            case _ if not isinstance(node, SCOPES):
                for child in ast.iter_child_nodes(node):
                    self._statement(child) if isinstance(child, ast.stmt) else self._value(child)

    def _stored(self, value: ast.expr) -> Known:
        """A flag that is set in one arm of a choice carries that choice on."""
        is_flag = isinstance(value, ast.Constant) and isinstance(value.value, bool)
        return Taint.VALUE if is_flag and self._guards else self._value(value)

    def _test(self, choice: ast.AST, test: ast.AST) -> bool:
        if is_made_up := Taint.VALUE in whole(self._value(test)):
            self.branches[choice] = test
        return is_made_up

    def _arms(self, is_made_up: bool, arms: list[list[ast.stmt]]) -> None:
        before, after = self._names, Names()
        self._guards += is_made_up
        for arm in arms:
            self._names = dict(before)
            self._run(arm)
            after = merged(after, self._names)
        self._guards -= is_made_up
        self._names = after

    def _loop(self, loop: ast.For | ast.AsyncFor | ast.While) -> None:
        outer_jumps, self._at_jumps = self._at_jumps, {}
        for _ in range(_ROUNDS):
            before = dict(self._names)
            if isinstance(loop, ast.While):
                self._test(loop, loop.test)
            else:
                self._iterate(loop, loop.target, loop.iter)
            self._run(loop.body)
            self._names = merged(before, merged(self._names, self._at_jumps))
            if self._names == before or self._steps > _STEPS:
                break
        self._at_jumps = outer_jumps
        self._arms(False, [[], loop.orelse])

    def _iterate(self, loop: ast.AST, target: ast.expr, items: ast.expr) -> None:
        item: Known = derived(whole(self._value(items)))
        if items in self.branches:  # a range()
            self.branches[loop] = self.branches.pop(items)
        if isinstance(target, ast.Tuple) and last_name(items) in ("items", "enumerate"):
            item = {1: whole(item)}
        self._assign(target, item)

    def _try(self, node: ast.AST) -> None:
        outer, self._in_try = self._in_try, dict(self._names)
        self._run(block(node, "body"))
        interrupted = self._in_try
        self._run(block(node, "orelse"))
        self._names = merged(self._names, interrupted)
        handlers = [each for each in block(node, "handlers") if isinstance(each, ast.ExceptHandler)]
        self._arms(False, [[], *(handler.body for handler in handlers)])
        self._run(block(node, "finalbody"))
        self._in_try = merged(outer, self._in_try)

    def _assign(self, target: ast.AST, known: Known) -> None:
        match target:
            case ast.Tuple(parts) | ast.List(parts):
                has_rest = any(isinstance(part, ast.Starred) for part in parts)
                for index, part in enumerate(parts):
                    self._assign(part, _part(known, None if has_rest else index))
            case ast.Starred(rest):
                self._assign(rest, held(whole(known)))
            case ast.Subscript(container, key):
                self._value(key)
                old = self._value(container)
                if isinstance(key, ast.Constant) and (isinstance(old, dict) or not old):
                    parts_before = old if isinstance(old, dict) else {}
                    self._assign(container, _parts({**parts_before, key.value: known}))
                else:
                    self._assign(container, either(old, held(whole(known))))
            case _ if name := dotted(target):
                self._set(name, known)

    def _set(self, name: str, known: Known) -> None:
        if not known:
            self._names.pop(name, None)
            return
        self._names[name] = known
        self._in_try[name] = either(self._in_try.get(name, CLEAN), known)
        if name.startswith("self."):
            self.attributes[name] = either(self.attributes.get(name, CLEAN), known)

    def _value(self, node: ast.AST) -> Known:
        self._steps += 1
        known = either(self._computed(node), self._sources.get(node, CLEAN))
        if known:
            self.taints[node] = self.taints.get(node, CLEAN) | whole(known)
        return known

    def _values(self, nodes: Iterable[ast.AST]) -> Taint:
        return taint.union([self._value(node) for node in nodes])

    def _computed(self, node: ast.AST) -> Known:
        match node:
            case ast.Name(name):
                return self._names.get(name, CLEAN)
            case ast.Attribute(owner, name):
                inherited = taint.of_attribute(name, whole(self._value(owner)))
                return self._names.get(dotted(node), inherited)
            case ast.Subscript(container, key):
                known, index = self._value(container), derived(whole(self._value(key)))
                is_cut = index and isinstance(key, (ast.Slice, ast.Tuple))
                part = _part(known, key.value if isinstance(key, ast.Constant) else None)
                return part | (Taint.SHAPE if is_cut else index)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return _parts(dict(enumerate(map(self._value, items))))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                pairs = zip(keys, map(self._value, values), strict=True)
                return _parts({getattr(key, "value", None): known for key, known in pairs})
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict():
                return held(self._values(ast.iter_child_nodes(node)))
            case ast.NamedExpr(target, value):
                self._assign(target, known := self._value(value))
                return known
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse):
                chosen = Taint.VALUE if self._test(node, test) else CLEAN
                return either(either(self._value(body), self._value(orelse)), chosen)
            case ast.BoolOp(_, [*tests, last]):
                decided = [self._test(node, test) for test in tests]
                return self._values([last]) | (Taint.VALUE if any(decided) else CLEAN)
            case ast.Compare(left, comparisons, others):
                compared = derived(self._values([left, *others]))
                return CLEAN if isinstance(comparisons[0], (ast.Is, ast.IsNot)) else compared
            case _ if isinstance(node, _COMPREHENSIONS):
                return self._comprehension(node)
        inside = CLEAN if isinstance(node, SCOPES) else self._values(ast.iter_child_nodes(node))
        if isinstance(node, (ast.Yield, ast.YieldFrom)):
            self.returned = either(self.returned, held(inside))
        return CLEAN if isinstance(node, ast.JoinedStr) else inside

    def _call(self, call: ast.Call) -> Known:
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        receiver = self._value(owner) if owner else CLEAN
        arguments, name = self._values([*call.args, *call.keywords]), last_name(call)
        if name == "range":
            if Taint.VALUE in arguments:
                self.branches[call] = call
            return CLEAN
        if owner and arguments and name in _STORES:
            self._assign(owner, either(receiver, held(arguments)))
        if name in ("get", "pop") and call.args and isinstance(call.args[0], ast.Constant):
            return _part(receiver, call.args[0].value)
        return taint.of_call(call, whole(receiver), arguments)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> Taint:
        before, is_filtered = dict(self._names), False
        for each in node.generators:
            self._iterate(node, each.target, each.iter)
            is_filtered |= sum(self._test(test, test) for test in each.ifs) > 0
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        result = held(self._values(parts))
        self._names = before
        return result | (Taint.SHAPE if is_filtered else CLEAN)


def _parts(parts: Mapping[object, Known]) -> Known:
    return {key: whole(known) for key, known in parts.items() if known} or CLEAN


def _part(known: Known, key: object) -> Taint:
    """With None for the key, it may be any part."""
    if isinstance(known, dict) and key is not None:
        return known.get(key, CLEAN)
    return derived(whole(known))


def merged(one: Names, other: Names) -> Names:
    return one | {name: either(one.get(name, CLEAN), known) for name, known in other.items()}
