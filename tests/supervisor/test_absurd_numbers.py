"""A stored recording with absurd numbers is refused, by its file and the limit."""

import json
import shutil
import tarfile

import msgspec
import pytest
from jobs import ROOT

import commsan
from commsan.readers.recording import stored
from commsan.recorder import format

HUGE = 10**9
HEADER = stored.HEADER.size


@pytest.fixture
def out(tmp_path):
    with tarfile.open(ROOT / "tests/compatibility/recording-0.1.0.tar.gz") as archive:
        archive.extractall(tmp_path / "out", filter="data")
    return tmp_path / "out"


def rewrite(path, change):
    data = path.read_bytes()
    content = msgspec.msgpack.decode(data[HEADER:])
    change(content)
    path.write_bytes(data[:HEADER] + msgspec.msgpack.encode(content))


def append_event(segment, event):
    data, text, size = segment.read_bytes(), json.dumps(event).encode(), format.TEXT_BYTES
    slot = stored.HEADER.unpack_from(data)[2] + (len(data) - HEADER) // format.SLOT.size
    parts = [text[start : start + size] for start in range(0, len(text), size)]
    kinds = [format.TEXT_START, *[format.TEXT_MORE] * (len(parts) - 2), format.TEXT_END]
    for stamp, (kind, part) in enumerate(zip(kinds, parts, strict=True), slot + 1):
        data += format.TEXT.pack(kind, len(part), part, stamp)
    segment.write_bytes(data)


def groups(*memberships):
    group = {"key": "g", "name": "g", "description": "", "backends": {}, "timeout_s": None}
    return {"groups": [{**group, "ranks": runs} for runs in memberships]}


@pytest.mark.parametrize(
    ("fields", "claim"),
    [
        ({"size": HUGE}, "a world size of 1,000,000,000, and the limit is 0 to 1,048,576"),
        ({"rank": HUGE}, "a rank of"),
        ({"rank": -HUGE}, "a rank of"),
        ({"generation": HUGE}, "an attempt of"),
        ({"lanes": [{"key": ["g", "", 0, 0], "count": HUGE**2}]}, "an operation count of"),
        (groups([[0, HUGE, 1]]), "a group size of"),
        (groups([[0, HUGE, 0], [0, -HUGE, 0]]), "a group size of"),
        (groups([[0, 10**6, 1]] * 1000), "a group size of"),
        (groups([[0, 2, HUGE]]), "a rank of"),
        (groups(*([[first, 10**6, 1]] for first in range(1000))), "a total membership of"),
    ],
)
def test_in_a_state(out, fields, claim):
    state = next(out.rglob("state"))
    rewrite(state, lambda content: content["ranks"][0].update(fields))
    with pytest.raises(commsan.InputError) as refusal:
        commsan.diagnose(out)
    assert f"{state} claims {claim}" in str(refusal.value)


@pytest.mark.parametrize("kind", ["gaps", "expanded", "order"])
def test_a_misuse_without_its_tensors_is_left_out(out, kind):
    state, before = next(out.rglob("state")), commsan.diagnose(out).findings
    rewrite(state, lambda content: content["ranks"][0].update(misuses=[{"kind": kind}]))
    assert commsan.diagnose(out).findings == before


def test_in_a_verdict_it_costs_only_that_file(out):
    verdict = next(out.rglob("*.verdict"))
    rewrite(verdict, lambda content: content["findings"][0].update(ranks=[HUGE]))
    report = commsan.diagnose(out)
    assert report.root_cause.ranks == (1,)
    assert any(gap.file == str(verdict) and "the limit" in gap.summary for gap in report.gaps)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "event",
    [
        {"event": "signature", "id": 99, "group": "g", "kind": "x", "members": [[0, HUGE, 1]]},
        {"event": "world", "rank": HUGE, "size": 2},
    ],
)
def test_in_a_segment(out, event, is_packed):
    for segment in out.rglob("*.segment"):
        append_event(segment, event)
    path = shutil.make_archive(out.parent / "job", "gztar", out) if is_packed else out
    with pytest.raises(commsan.InputError, match=r"\.segment claims .* limit is 0 to 1,048,576"):
        commsan.diagnose(path)
