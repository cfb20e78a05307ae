"""Follows NaN and infinity through one rank's communication."""

from msgspec.structs import replace

from commsan.model.fingerprints import NonFiniteSpan
from commsan.model.lanes import LaneKey
from commsan.model.ops import Op
from commsan.model.recording import lane_of
from commsan.readers.recording.fingerprints.events import FingerprintEvent
from commsan.readers.recording.slots import Decoder, Reference

_LONGEST_STEP = 2048  # in fingerprints
_SITES_KEPT, _LANES_KEPT, _DEFINITIONS_KEPT = 4096, 128, 4096


class NonFiniteTracker:
    """Finds the spans of a rank's communication that hold NaN or infinity.

    A span is over once a whole training step has gone by with finite values only. Steps are not
    recorded, so one is taken to be as long as the longest interval between any site's calls.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mask: NonFiniteSpan | None = None
        self._first: NonFiniteSpan | None = None
        self._last: NonFiniteSpan | None = None
        # All three count fingerprints.
        self._clock = self._last_non_finite_at = self._step_length = 0
        self._sites: dict[tuple[int, int], int] = {}  # by the ids of signature and stack
        self._seen_at: dict[tuple[int, bool], int] = {}  # by call site, and whether it is a result
        self._masks: set[int] = set()
        self._streaks: dict[tuple[int, bool], int] = {}  # non-finite calls in this span, by site
        self._non_finite_sites: set[tuple[int, bool]] = set()
        self._lane_seqs: dict[LaneKey, int] = {}

    def first_and_last(self) -> tuple[NonFiniteSpan | None, NonFiniteSpan | None]:
        streak = max(self._streaks.values(), default=0)
        last = self._last and replace(self._last, is_over=self._is_over(), streak=streak)
        return self._first or last, last

    def take(self, event: FingerprintEvent, template: Op, decoder: Decoder) -> None:
        reference, value, lane = event.op, event.value, lane_of(template)
        if value is not None and not event.may_be_overwritten:
            line = self._site(reference, template, decoder)
            site = line, event.is_result
            is_new = site not in self._seen_at
            self._tick(site)
            # Infinity is normal as the start of a minimum or maximum, and in an attention mask.
            is_infinite = bool(value.non_finite) and not value.has_nan
            is_expected = is_infinite and template.reduce_op in ("min", "max")
            is_mask = is_infinite and not template.reduce_op and (is_new or line in self._masks)
            if not value.non_finite or is_expected:
                self._non_finite_sites.discard(site)
            elif op := decoder.referenced_op(reference):
                lane_seqs = tuple(self._lane_seqs.items())[:_LANES_KEPT]
                found = NonFiniteSpan(
                    op=op, first=value, was_received=event.is_result, lane_seqs=lane_seqs
                )
                if not is_mask:
                    self._add_non_finite(site, found)
                else:
                    self._masks.add(line)
                    self.mask = self.mask or (None if event.is_result else found)
        if lane.direction != "send" and (lane.direction or not event.is_result or value is None):
            self._lane_seqs[lane] = max(self._lane_seqs.get(lane, 0), reference.seq)

    def _site(self, reference: Reference, template: Op, decoder: Decoder) -> int:
        ids = reference.signature, reference.stack
        if ids not in self._sites:
            if len(self._sites) >= _DEFINITIONS_KEPT:
                self._sites.clear()
            frames = decoder.frames(reference.stack)
            self._sites[ids] = hash((lane_of(template), template.kind, frames))
        return self._sites[ids]

    def _tick(self, site: tuple[int, bool]) -> None:
        self._clock += 1
        self._step_length = max(
            self._step_length, self._clock - self._seen_at.get(site, self._clock)
        )
        if site in self._seen_at or len(self._seen_at) < _SITES_KEPT:
            self._seen_at[site] = self._clock

    def _add_non_finite(self, site: tuple[int, bool], found: NonFiniteSpan) -> None:
        if self._last is None or self._is_over(leeway=1):
            if self._last is not None:
                self._first = self._first or replace(self._last, is_over=True)
            self._last, self._streaks, self.count = found, {}, self.count + 1
            self._non_finite_sites.clear()
        self._last_non_finite_at = self._clock
        if site in self._seen_at:
            self._non_finite_sites.add(site)
            self._streaks[site] = self._streaks.get(site, 0) + 1

    def _is_over(self, leeway: int = 0) -> bool:
        clean = self._clock - leeway - self._last_non_finite_at
        return clean >= _LONGEST_STEP or (clean >= self._step_length and not self._non_finite_sites)
