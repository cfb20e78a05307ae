"""Sums up a rank's fingerprints in bounded space, and reads them in full where that is needed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from commsan.model.digest import MODULUS, weight
from commsan.model.fingerprints import (
    SAME_RESULT_KINDS,
    FingerprintedOp,
    FingerprintSummary,
    LaneFingerprints,
)
from commsan.model.lanes import LaneKey
from commsan.model.recording import NodeState, RankSummary, lane_of
from commsan.readers.recording import stored
from commsan.readers.recording.fingerprints.events import decode_event
from commsan.readers.recording.fingerprints.non_finite import NonFiniteTracker
from commsan.readers.recording.fingerprints.stream import fingerprinted_ops
from commsan.readers.recording.slots import Decoder, Event

_STRIDES, _BLOCKS_PER_STRIDE = (1, 16, 256, 4096), 8


class _LaneSums:
    """Sums the hashes of one lane. Results arrive in the order of their waits, which may be any."""

    def __init__(self) -> None:
        self.last_seq = self._total = 0
        self.is_unordered = False
        self._blocks: dict[int, dict[int, int]] = {stride: {} for stride in _STRIDES}

    def add(self, seq: int, hash_value: int) -> None:
        term = hash_value * weight(seq)
        self.last_seq, self._total = max(self.last_seq, seq), (self._total + term) % MODULUS
        for stride, blocks in self._blocks.items():
            block = -(-seq // stride)
            blocks[block] = blocks.get(block, 0) + term
            if len(blocks) > _BLOCKS_PER_STRIDE:
                del blocks[min(blocks)]

    def digests(self) -> dict[int, int]:
        marks = {0: 0, self.last_seq: self._total}
        for stride, blocks in self._blocks.items():
            rest = self._total
            for block in sorted(blocks, reverse=True):
                rest -= blocks[block]
                marks[(block - 1) * stride] = rest % MODULUS
        return marks


class FingerprintLog:
    """Turns a rank's fingerprint events, as they arrive, into its FingerprintSummary."""

    def __init__(self) -> None:
        self._sums: dict[LaneKey, _LaneSums] = defaultdict(_LaneSums)
        self._non_finite = NonFiniteTracker()
        self._unread: Counter[str] = Counter()
        self._has_scaler = self._has_events = False

    def take(self, event: Event, decoder: Decoder) -> bool:
        """Return whether the event shows NaN or infinity."""
        self._has_events = True
        if event["event"] == "fingerprint_scaler":
            self._has_scaler = True
            return False
        found = decode_event(event)
        template = decoder.template(found.op.signature)
        if template is None:
            return False
        lane = lane_of(template)
        if found.is_unordered:
            self._sums[lane].is_unordered = True
        if found.is_result and found.value is None:
            self._unread[template.kind] += 1
        if found.is_result or template.kind == "send":
            shared = found.value if template.kind in SAME_RESULT_KINDS else None
            self._sums[lane].add(found.op.seq, int(shared.hash, 16) if shared else 0)
        self._non_finite.take(found, template, decoder)
        return bool(found.value and found.value.non_finite)

    def summary(self) -> FingerprintSummary | None:
        if not self._has_events:
            return None
        first, last = self._non_finite.first_and_last()
        return FingerprintSummary(
            lanes=tuple(
                LaneFingerprints(
                    key=key, last_seq=t.last_seq, digests=t.digests(), is_unordered=t.is_unordered
                )
                for key, t in self._sums.items()
            ),
            first_span=first,
            last_span=last,
            span_count=self._non_finite.count,
            mask=self._non_finite.mask,
            has_scaler=self._has_scaler,
            unread=dict(self._unread),
        )


def fingerprint_fetcher(
    files: stored.Files, read_source: bool = False
) -> Callable[[NodeState, RankSummary, Mapping[LaneKey, int] | None], Iterator[FingerprintedOp]]:
    def fetch(
        node: NodeState, summary: RankSummary, after: Mapping[LaneKey, int] | None
    ) -> Iterator[FingerprintedOp]:
        """Yield a rank's operations after the given sequence numbers, or all of them."""
        segments = stored.segments_of(files(node.node), summary.recording)
        if after is None:
            return fingerprinted_ops(segments, read_source)
        return (
            each
            for each in fingerprinted_ops(stored.segments_from(segments, after), read_source)
            if (floor := after.get(lane_of(each.op))) is not None and (each.op.seq or 0) > floor
        )

    return fetch
