"""Spreads slices that overlap over several rows, since a viewer can only nest those of one."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from commsan.model.trace import Row, Slice

MOST_ROWS = 32
_OF_A_MARK = ("group", "seq", "source")


def packed(name: str, slices: Iterable[Slice]) -> list[Row]:
    """Put each slice in the first row that is free.

    Past `MOST_ROWS`, only a slice's start is drawn, so that a thousand open calls fit a screen.
    """
    rows: list[list[Slice]] = []
    for each in sorted(slices, key=lambda each: (each.start, -each.end)):
        at = next((at for at, row in enumerate(rows) if row[-1].end <= each.start), len(rows))
        if at == len(rows):
            rows.append([])
        rows[at].append(each if at < MOST_ROWS else _only_start(each))
    return [Row(f"{name} ({at + 1})" if at else name, row) for at, row in enumerate(rows)]


def place_arrivals(rows: Iterable[Row], sent_at: Mapping[int, int]) -> list[Slice]:
    """End each arrow at a slice that begins after its send, or Perfetto would turn it around.

    A receive that came first gets a mark at its end. Return the marks for those that were over
    even before the send, because their wait was not seen or the host only queued them.
    """
    late: list[Slice] = []
    for row in rows:
        slices = []
        for each in row.slices:
            slices.append(each)
            if each.receives and (sent := sent_at[each.receives]) >= each.start:
                time = max(each.end - 1, sent + 1)
                details = {key: each.details[key] for key in _OF_A_MARK if key in each.details}
                name = "message " + each.name.removeprefix("recv ")
                mark = Slice("mark", name, time, time + 1, details, receives=each.receives)
                (slices if time < each.end else late).append(mark)
                each.receives = 0
        row.slices[:] = slices
    return late


def _only_start(each: Slice) -> Slice:
    details = {**each.details, "lasted_us": each.end - each.start}
    return replace(each, end=each.start + 1, details=details)
