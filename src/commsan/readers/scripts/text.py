"""Strings that remember which line each character was written on."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from commsan.model.finding import Site
from commsan.model.launch import HOLES, OWN_VALUES, UNKNOWN, Written
from commsan.model.secrets import mask

_LONGEST_VALUE = 100_000
_HOLE = re.compile(f"[{HOLES}]")
_OWN = re.compile(f"[{OWN_VALUES}]")


class CharOrigin(NamedTuple):
    """The line of one character. `tentative` marks a default, which a caller may override."""

    site: Site
    tentative: bool = False


@dataclass(frozen=True, slots=True)
class Text:
    """A string with an origin for each character, which survives slicing and joining."""

    chars: str = ""
    origins: tuple[CharOrigin | None, ...] = ()

    @staticmethod
    def made(chars: str, site: Site | None = None) -> "Text":
        return Text(chars, (CharOrigin(site) if site else None,) * len(chars))

    @staticmethod
    def of_file(name: str, content: str) -> "Text":
        origins: list[CharOrigin] = []
        for number, line in enumerate(content.split("\n"), 1):
            site = Site(file=name, line=number, code=mask(line.strip())[:400])
            origins += [CharOrigin(site)] * (len(line) + 1)
        return Text(content, tuple(origins[:-1]))

    def __getitem__(self, span: slice) -> "Text":
        return Text(self.chars[span], self.origins[span])

    def __len__(self) -> int:
        return len(self.chars)

    @property
    def known(self) -> str | None:
        return None if _HOLE.search(self.chars) else self.chars

    @property
    def certain(self) -> str | None:
        """The value, unless part of it is unknown or a default that the caller may override."""
        return None if self.is_tentative else self.known

    @property
    def is_tentative(self) -> bool:
        return any(origin and origin.tentative for origin in self.origins)

    @property
    def site(self) -> Site | None:
        return next((origin.site for origin in self.origins if origin), None)

    @property
    def last_site(self) -> Site | None:
        """The line of its end, where a value that starts with a variable is written."""
        return self[::-1].site

    def tentative(self) -> "Text":
        return Text(self.chars, tuple(o and CharOrigin(o.site, True) for o in self.origins))

    def split(self, pattern: str = r"\S+") -> list["Text"]:
        """Return the parts that match."""
        return [self[found.start() : found.end()] for found in re.finditer(pattern, self.chars)]

    def partition(self, separator: str) -> tuple[str, "Text | None"]:
        name, found, _ = self.chars.partition(separator)
        return name, self[len(name) + 1 :] if found else None

    def sub(self, pattern: str, replacement: Callable[[re.Match[str]], "Text"]) -> "Text":
        parts, start = [], 0
        for found in re.finditer(pattern, self.chars):
            parts += [self[start : found.start()], replacement(found)]
            start = found.end()
        return joined([*parts, self[start:]]) if parts else self

    def without(self, pattern: str) -> "Text":
        return self.sub(pattern, lambda _: NOTHING)

    def with_unknown(self, pattern: re.Pattern[str]) -> "Text":
        """Return the text with all that matches marked as unknown, at the same offsets."""
        return Text(pattern.sub(lambda found: UNKNOWN * len(found[0]), self.chars), self.origins)

    def handed_on(self) -> "Text":
        """Return the text as other nodes get it: what was this shell's own is the same for all."""
        return self.with_unknown(_OWN)

    def setting(self, site: Site | None = None, tentative: bool = False) -> Written:
        sites = dict.fromkeys(origin.site for origin in dict.fromkeys(self.origins) if origin)
        site = site or self.site
        others = tuple(other for other in sites if other != site)[:3]
        return Written(self.known, site, self.chars, others, tentative or self.is_tentative)


NOTHING = Text()
UNKNOWABLE = Text.made(UNKNOWN)


def joined(parts: Iterable[Text], separator: str = "") -> Text:
    chars: list[str] = []
    origins: list[CharOrigin | None] = []
    for part in parts:
        if chars:
            chars.append(separator)
            origins += [None] * len(separator)
        chars.append(part.chars)
        origins += part.origins
        if len(origins) > _LONGEST_VALUE:
            return UNKNOWABLE
    return Text("".join(chars), tuple(origins))
