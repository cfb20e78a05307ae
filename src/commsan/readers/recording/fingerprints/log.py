"""Sums up a rank's fingerprints in bounded space, and reads them in full where that is needed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from commsan.model.digest import MODULUS, weight
from commsan.model.fingerprints import AGREED, FingerprintedOp, FingerprintSummary, LaneFingerprints
from commsan.model.recording import LaneKey, NodeState, RankSummary, lane_of
from commsan.readers.recording import stored
from commsan.readers.recording.fingerprints.episodes import Episodes
from commsan.readers.recording.fingerprints.events import reading_of
from commsan.readers.recording.fingerprints.stream import printed_ops, segments_from
from commsan.readers.recording.slots import Decoder, Event

_STRIDES, _MARKS_OF_A_STRIDE = (1, 16, 256, 4096), 8


class _Tally:
    """Sums the claims of one lane. Results come in the order of their waits, which may be any."""

    def __init__(self) -> None:
        self.reach = self._total = 0
        self.is_unordered = False
        self._blocks: dict[int, dict[int, int]] = {stride: {} for stride in _STRIDES}

    def add(self, place: int, claim: int) -> None:
        term = claim * weight(place)
        self.reach, self._total = max(self.reach, place), (self._total + term) % MODULUS
        for stride, blocks in self._blocks.items():
            block = -(-place // stride)
            blocks[block] = blocks.get(block, 0) + term
            if len(blocks) > _MARKS_OF_A_STRIDE:
                del blocks[min(blocks)]

    def digests(self) -> dict[int, int]:
        marks = {0: 0, self.reach: self._total}
        for stride, blocks in self._blocks.items():
            rest = self._total
            for block in sorted(blocks, reverse=True):
                rest -= blocks[block]
                marks[(block - 1) * stride] = rest % MODULUS
        return marks


class FingerprintLog:
    def __init__(self) -> None:
        self._tallies: dict[LaneKey, _Tally] = defaultdict(_Tally)
        self._episodes = Episodes()
        self._unread: Counter[str] = Counter()
        self._has_scaler = self._has_events = False

    def take(self, event: Event, decoder: Decoder) -> None:
        self._has_events = True
        self._has_scaler |= event["event"] == "fingerprint_scaler"
        template = decoder.template(event["op"][1]) if event["event"] == "fingerprint" else None
        if template is None:
            return
        reading, lane, place = reading_of(event), lane_of(template), event["op"][3]
        if reading.is_unordered:
            self._tallies[lane].is_unordered = True
        if reading.is_result and reading.value is None:
            self._unread[template.kind] += 1
        if reading.is_result or template.kind == "send":
            is_claim = template.kind in AGREED and reading.value
            self._tallies[lane].add(place, int(is_claim.hash, 16) if is_claim else 0)
        self._episodes.take(event["op"], template, reading, decoder)

    def summary(self) -> FingerprintSummary | None:
        if not self._has_events:
            return None
        first, last = self._episodes.ends()
        return FingerprintSummary(
            lanes=tuple(
                LaneFingerprints(
                    key=key, reach=t.reach, digests=t.digests(), is_unordered=t.is_unordered
                )
                for key, t in self._tallies.items()
            ),
            first_episode=first,
            last_episode=last,
            episodes=self._episodes.count,
            mask=self._episodes.mask,
            has_scaler=self._has_scaler,
            unread=dict(self._unread),
        )


class _Fetcher:
    def __init__(self, files: stored.Files, read_source: bool) -> None:
        self._files, self._read_source = files, read_source

    def __call__(
        self, node: NodeState, summary: RankSummary, after: Mapping[LaneKey, int] | None
    ) -> Iterator[FingerprintedOp]:
        """Yield a rank's operations past the given places in the given lanes, or all of them."""
        segments = stored.segments_of(self._files(node.node), summary.recording)
        if after is None:
            return printed_ops(segments, self._read_source)
        return (
            each
            for each in printed_ops(segments_from(segments, after), self._read_source)
            if (floor := after.get(lane_of(each.op))) is not None and (each.op.seq or 0) > floor
        )


def fingerprint_fetcher(files: stored.Files, read_source: bool = False) -> _Fetcher:
    return _Fetcher(files, read_source)
