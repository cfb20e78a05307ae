"""Where a rank's made-up values went: into its callers, and into its objects' other methods."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from commsan.analysis.branches.places import FUNCTIONS, Place, block, dotted, places_of
from commsan.analysis.shortfalls.flow import Flow, Names, merged
from commsan.analysis.shortfalls.sources import reaches_the_job, sources_at
from commsan.analysis.shortfalls.taint import CLEAN, Known, Taint, either
from commsan.model.frames import Frame
from commsan.model.python_source import ReadPython
from commsan.model.recording import MadeUpRead

_ROUNDS = 3  # a caller's findings can add to those of a function that an earlier read passed


class Spread:
    """The flows of all the functions that some reads can have reached."""

    def __init__(self, reads: Iterable[MadeUpRead], read_python: ReadPython) -> None:
        self.reads, self.read_python = tuple(reads), read_python
        self.places: dict[ast.AST, Place] = {}  # one in each function, or in a method beside it
        self._sources: dict[ast.AST, dict[ast.AST, Known]] = defaultdict(dict)
        self._names: dict[ast.AST, Names] = defaultdict(dict)  # of functions and of classes
        self._flows: dict[ast.AST, Flow] = {}
        taken = (read for read in self.reads if not read.raised and reaches_the_job(read.frames))
        stacks = [self.places_of(read.frames) for read in taken]
        for place in (stack[-1] for stack in stacks if stack):
            if place:
                self._add_sources(place, sources_at(place))
        for _ in range(_ROUNDS):
            for stack in stacks:
                self._climb(stack)

    @property
    def has_shapes(self) -> bool:
        """Tell whether any tensor has a made-up size, which may show far from where it began."""
        taints = (each for scope in self.places for each in self.flow(scope).taints.values())
        return any(Taint.SHAPE in each for each in taints)

    def places_of(self, frames: Sequence[Frame]) -> list[Place | None]:
        """Return them outermost first. Before Python 3.12, a comprehension has its own frame."""
        places = places_of(self.read_python, frames)
        return [
            place
            for place, callee in zip(places, [*places[1:], None], strict=False)
            if not (place and callee and _is_part_of(callee, place))
        ]

    def flow(self, scope: ast.AST) -> Flow:
        if scope not in self._flows:
            self._flows[scope] = self._flow_with(self.places[scope], scope, {})
        return self._flows[scope]

    def along(self, frames: Sequence[Frame]) -> Iterator[tuple[Place, Flow] | None]:
        """Yield each function of a stack, outermost first, knowing the arguments that it got."""
        call, flow = None, None
        for place in self.places_of(frames):
            given: Names = _arguments(call, flow, place.path[0]) if call and flow and place else {}
            flow = place and self._flow_with(place, place.path[0], given)
            call = place and place.call
            yield (place, flow) if place and flow else None

    def _flow_with(self, place: Place, scope: ast.AST, given: Names) -> Flow:
        shared = self._names[place.outer[-1]] if _is_method(place) else {}
        return Flow(scope, self._sources[scope], merged(merged(shared, self._names[scope]), given))

    def _climb(self, stack: Sequence[Place | None]) -> None:
        for place, caller in zip(stack[::-1], [*stack[-2::-1], None], strict=False):
            if place is None or place.path[0] not in self.places:
                return
            flow = self.flow(place.path[0])
            if flow.attributes and _is_method(place):
                self._add_attributes(place, flow.attributes)
            if caller is None or caller.call is None:
                return
            # A size is not followed outwards, or one masked sum would taint the whole model.
            if returned := _without_shapes(flow.returned):
                self._add_sources(caller, {caller.call: returned})
            if flow.attributes and (receiver := _receiver(caller.call, place.path[0])):
                names = flow.attributes.items()
                self._add_names(caller, {receiver + n.removeprefix("self"): k for n, k in names})

    def _add_sources(self, place: Place, sources: dict[ast.AST, Known]) -> None:
        scope = place.path[0]
        old = self._sources[scope]
        new = old | {node: either(old.get(node, CLEAN), each) for node, each in sources.items()}
        self.places.setdefault(scope, place)
        if new != old:
            self._sources[scope] = new
            self._flows.pop(scope, None)

    def _add_names(self, place: Place, names: Names) -> None:
        self._add_to(place.path[0], names, [place.path[0]], place)
        own = {name: known for name, known in names.items() if name.startswith("self.")}
        if own and _is_method(place):
            self._add_attributes(place, own)

    def _add_attributes(self, place: Place, names: Names) -> None:
        members = block(place.outer[-1], "body")
        self._add_to(
            place.outer[-1], names, [m for m in members if isinstance(m, FUNCTIONS)], place
        )

    def _add_to(self, key: ast.AST, names: Names, scopes: Sequence[ast.AST], place: Place) -> None:
        if (new := merged(self._names[key], names)) != self._names[key]:
            self._names[key] = new
            for scope in scopes:
                self.places.setdefault(scope, place)
                self._flows.pop(scope, None)


def _is_part_of(callee: Place, place: Place) -> bool:
    return callee.frame.function.startswith("<") and callee.path[0] is place.path[0]


def _is_method(place: Place) -> bool:
    return bool(place.outer) and isinstance(place.outer[-1], ast.ClassDef)


def _without_shapes(known: Known) -> Known:
    if isinstance(known, dict):
        return {key: each for key, each in known.items() if Taint.SHAPE not in each} or CLEAN
    return CLEAN if Taint.SHAPE in known else known


def _receiver(call: ast.Call, method: ast.AST) -> str:
    """Return the caller's name for the method's `self`: "meter" of `meter.add()` or `meter()`."""
    owner, _, name = dotted(call.func).rpartition(".")
    return owner if name == getattr(method, "name", "") else dotted(call.func)


def _arguments(call: ast.Call, flow: Flow, callee: ast.AST) -> Names:
    if not isinstance(callee, (*FUNCTIONS, ast.Lambda)):
        return {}
    names = [each.arg for each in (*callee.args.posonlyargs, *callee.args.args)]
    named = zip((name for name in names if name not in ("self", "cls")), call.args, strict=False)
    pairs = [*named, *((each.arg or "", each.value) for each in call.keywords)]
    return {name: flow.taints[node] for name, node in pairs if node in flow.taints}
