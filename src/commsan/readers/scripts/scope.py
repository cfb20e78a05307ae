"""What is known at one point of a job's script."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from commsan.model.config import Setting
from commsan.model.finding import Site
from commsan.model.launch import Fact
from commsan.readers.scripts.text import UNKNOWABLE, Text, joined

Words = tuple[Text, ...]


class Binding(NamedTuple):
    """A shell variable's value, and where it was assigned."""

    items: Words  # one for a string, any number for an array, none once it is unset
    site: Site | None = None
    exported: bool = False
    # What it holds on some paths, where the paths disagree.
    options: tuple["Binding", ...] = ()

    @property
    def text(self) -> Text:
        return self.items[0] if self.items else Text()


@dataclass
class Scope:
    """The variables, versions and resources that a command would get at this point."""

    variables: dict[str, Binding] = field(default_factory=dict)
    positional: Words | None = None  # None where the caller's arguments are unknown
    facts: dict[Fact, Setting] = field(default_factory=dict)
    versions: dict[str, Setting] = field(default_factory=dict)
    image: Setting | None = None
    complete: bool = True  # nothing that we could not read has set variables
    exports_all: bool = False
    ended: bool = False

    def copy(self) -> "Scope":
        return replace(
            self,
            variables=dict(self.variables),
            facts=dict(self.facts),
            versions=dict(self.versions),
        )

    def child(self) -> "Scope":
        """Return what a program started from here inherits."""
        inherited = {name: one for name, one in self.variables.items() if one.exported}
        return replace(self.copy(), variables=inherited, positional=None, exports_all=False)

    def handed_on(self) -> "Scope":
        """Return the scope as a command gets it that is started on other nodes."""
        scope = self.copy()
        scope.facts.pop("in-branch", None)
        for name, binding in self.variables.items():
            items = tuple(item.handed_on() for item in binding.items)
            scope.variables[name] = binding._replace(items=items)
        return scope

    def export(self, name: str, value: Text, site: Site | None) -> None:
        self.variables[name] = Binding((value,), site, exported=True)

    def export_pair(self, pair: Text, outer: "Scope | None" = None) -> None:
        """Apply NAME=value, or a bare NAME that passes on the value that it has in `outer`."""
        name, value = pair.partition("=")
        if not name.isidentifier():
            self.complete = False
        elif value is not None:
            self.export(name, value, pair.site)
        elif outer:
            passed = outer.variables.get(name)
            self.variables[name] = (
                passed if passed and passed.exported else Binding((UNKNOWABLE,), None, True)
            )

    def become_one_of(self, paths: Sequence["Scope"]) -> None:
        """Keep what all the paths that go on agree about."""
        live = [path for path in paths if not path.ended] or paths[:1]
        names = dict.fromkeys(name for path in live for name in path.variables)
        self.variables = {name: _common([p.variables.get(name) for p in live]) for name in names}
        self.facts = {
            k: v for k, v in live[0].facts.items() if all(p.facts.get(k) == v for p in live)
        }
        self.versions = {
            k: v for k, v in live[0].versions.items() if all(p.versions.get(k) == v for p in live)
        }
        self.complete = all(path.complete for path in live)
        self.exports_all = any(path.exports_all for path in live)
        self.ended = live[0].ended
        same = all(path.positional is live[0].positional for path in live)
        self.positional = live[0].positional if same else None


def _common(bindings: Sequence[Binding | None]) -> Binding:
    present = [binding for binding in bindings if binding]
    first, exported = present[0], any(binding.exported for binding in present)
    if all(binding is first for binding in bindings):
        return first
    options = {
        (option.site, option.text.chars): option
        for binding in present
        for option in binding.options or (binding,)
        if option.items
    }
    alternatives = tuple(options.values())[-8:]
    if len(present) < len(bindings):
        return Binding((UNKNOWABLE,), first.site, exported, alternatives)
    spellings = [[item.chars for item in binding.items] for binding in present]
    if all(spelling == spellings[0] for spelling in spellings):
        options_too = alternatives if any(binding.options for binding in present) else ()
        return first._replace(exported=exported, options=options_too)
    if all(len(binding.items) == 1 for binding in present):
        # Scripts add options to a string in some branches; the words before those stay known.
        words = _shared_start([binding.text.split() for binding in present])
        return Binding((joined([*words, UNKNOWABLE], " "),), first.site, exported, alternatives)
    items = _shared_start([binding.items for binding in present])
    return Binding((*items, UNKNOWABLE), first.site, exported)


def _shared_start(lists: Sequence[Sequence[Text]]) -> list[Text]:
    shared = []
    for column in zip(*lists, strict=False):
        if len({word.chars for word in column}) > 1:
            break
        shared.append(column[0])
    return shared
