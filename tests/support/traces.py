"""Opens a trace as a viewer does, and refuses whatever Perfetto would drop or turn around."""

import gzip
import json
from collections import defaultdict


class Opened:
    """Each slice has its event's fields, and `end` and `row`. `arrows` has pairs of slices."""

    def __init__(self, data):
        content = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
        events, self.about = content["traceEvents"], content["otherData"]
        self.names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.order = [e["args"]["sort_index"] for e in events if e["name"] == "process_sort_index"]
        rows = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.slices = [
            {**e, "end": e["ts"] + e["dur"], "row": rows[e["tid"]]}
            for e in events
            if e["ph"] == "X"
        ]
        self._rows = defaultdict(list)
        for each in self.slices:
            assert each["ts"] >= 0 and each["dur"] >= 0 and each["pid"] in self.names, each
            self._rows[each["tid"]].append(each)
        for row in self._rows.values():
            _assert_nested(row)
        starts, ends = ([e for e in events if e["ph"] == phase] for phase in "sf")
        by_id = {each["id"]: each for each in ends}
        assert sorted(each["id"] for each in starts) == sorted(by_id) and len(by_id) == len(ends)
        self.arrows = [(self._around(each), self._around(by_id[each["id"]])) for each in starts]
        self.arrows.sort(key=lambda arrow: arrow[0]["ts"])
        assert all(source["ts"] < target["ts"] for source, target in self.arrows)

    def of(self, category, rank=None, **details):
        return [
            each
            for each in sorted(self.slices, key=lambda each: each["ts"])
            if each["cat"] == category and rank in (None, each["pid"])
            if details.items() <= each["args"].items()
        ]

    def _around(self, event):
        row = self._rows[event["tid"]]
        return min((e for e in row if e["ts"] <= event["ts"] < e["end"]), key=lambda e: e["dur"])


def names(slices):
    return [each["name"] for each in slices]


def _assert_nested(row):
    """Only a mark may lie within another slice, which would otherwise seem to be its caller."""
    open_until = []
    for each in sorted(row, key=lambda each: (each["ts"], -each["dur"])):
        open_until = [end for end in open_until if end > each["ts"]]
        assert not open_until or (each["cat"] == "mark" and each["end"] <= open_until[-1]), each
        open_until.append(each["end"])
