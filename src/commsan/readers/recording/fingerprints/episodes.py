"""Follows NaN and infinity through one rank's communication."""

from collections.abc import Sequence

from msgspec.structs import replace

from commsan.model.fingerprints import NonFiniteSpan
from commsan.model.ops import Op
from commsan.model.recording import LaneKey, lane_of
from commsan.readers.recording.fingerprints.events import Reading
from commsan.readers.recording.slots import Decoder

_LONGEST_STEP = 2048  # in fingerprints
_SITES_KEPT, _PLACES_KEPT, _DEFINITIONS_KEPT = 4096, 128, 4096


class Episodes:
    """An episode is over once a whole training step has gone by with finite values only.

    Steps are not recorded, so one is taken to be as long as the longest pause of any call site.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mask: NonFiniteSpan | None = None
        self._first: NonFiniteSpan | None = None
        self._last: NonFiniteSpan | None = None
        self._clock = self._spoiled_at = self._step = 0
        self._sites: dict[tuple[int, int], int] = {}  # by the ids of signature and stack
        self._seen_at: dict[tuple[int, bool], int] = {}
        self._masks: set[int] = set()
        self._streaks: dict[tuple[int, bool], int] = {}
        self._spoiled: set[tuple[int, bool]] = set()
        self._places: dict[LaneKey, int] = {}

    def ends(self) -> tuple[NonFiniteSpan | None, NonFiniteSpan | None]:
        streak = max(self._streaks.values(), default=0)
        last = self._last and replace(self._last, is_over=self._is_over(), streak=streak)
        return self._first or last, last

    def take(
        self, reference: Sequence[int], template: Op, reading: Reading, decoder: Decoder
    ) -> None:
        value, lane = reading.value, lane_of(template)
        if value is not None and not reading.is_doubtful:
            line = self._site(reference, template, decoder)
            site = line, reading.is_result
            is_new = site not in self._seen_at
            self._tick(site)
            # Infinity is how a maximum is started, and how attention is masked.
            is_infinite = bool(value.non_finite) and not value.has_nan
            is_expected = is_infinite and template.reduce_op in ("min", "max")
            is_mask = is_infinite and not template.reduce_op and (is_new or line in self._masks)
            if not value.non_finite or is_expected:
                self._spoiled.discard(site)
            elif op := decoder.referred(reference):
                places = tuple(self._places.items())[:_PLACES_KEPT]
                found = NonFiniteSpan(
                    op=op, first=value, was_received=reading.is_result, places=places
                )
                if not is_mask:
                    self._spoil(site, found)
                else:
                    self._masks.add(line)
                    self.mask = self.mask or (None if reading.is_result else found)
        if lane[1] != "send" and (lane[1] or not reading.is_result or value is None):
            self._places[lane] = max(self._places.get(lane, 0), reference[3])

    def _site(self, reference: Sequence[int], template: Op, decoder: Decoder) -> int:
        ids = reference[1], reference[2]
        if ids not in self._sites:
            if len(self._sites) >= _DEFINITIONS_KEPT:
                self._sites.clear()
            self._sites[ids] = hash((lane_of(template), template.kind, decoder.frames(ids[1])))
        return self._sites[ids]

    def _tick(self, site: tuple[int, bool]) -> None:
        self._clock += 1
        self._step = max(self._step, self._clock - self._seen_at.get(site, self._clock))
        if site in self._seen_at or len(self._seen_at) < _SITES_KEPT:
            self._seen_at[site] = self._clock

    def _spoil(self, site: tuple[int, bool], found: NonFiniteSpan) -> None:
        if self._last is None or self._is_over(leeway=1):
            if self._last is not None:
                self._first = self._first or replace(self._last, is_over=True)
            self._last, self._streaks, self.count = found, {}, self.count + 1
            self._spoiled.clear()
        self._spoiled_at = self._clock
        if site in self._seen_at:
            self._spoiled.add(site)
            self._streaks[site] = self._streaks.get(site, 0) + 1

    def _is_over(self, leeway: int = 0) -> bool:
        clean = self._clock - leeway - self._spoiled_at
        return clean >= _LONGEST_STEP or (clean >= self._step and not self._spoiled)
