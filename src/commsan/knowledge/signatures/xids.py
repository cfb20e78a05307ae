"""Turns the rows of xids.toml into entries like those of the other files."""

from collections.abc import Iterable, Iterator
from typing import Any

_GPU = r"Xid \((?:PCI:)?(?P<gpu>[\w:.]+)\): "


def xid_entries(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    known = set(document["routine"])
    for row in document["xid"]:
        entry = dict(row)
        numbers = entry.pop("numbers")
        known.update(numbers)
        entry["pattern"] = f"{_GPU}(?P<xid>{_one_of(numbers)}){entry.pop('then', '')}"
        entry["summary"] = row["summary"] + " (Xid {xid})"
        rest = row.get("example", "pid=411")
        entry["example"] = f"NVRM: Xid (PCI:0000:3b:00): {numbers[0]}, {rest}"
        yield entry
    pattern = rf"{_GPU}(?!{_one_of(sorted(known))})(?P<xid>\d+)"
    yield document["unknown"] | {"pattern": pattern}


def _one_of(numbers: Iterable[int]) -> str:
    return rf"(?:{'|'.join(map(str, numbers))})\b"
