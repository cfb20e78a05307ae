"""The supervisor does less while a job only makes calls and steps, and misses nothing by it."""

import math
import time

import pytest
from jobs import only_error, sanitize, torchrun

from commsan.readers.recording.history import History
from commsan.readers.recording.ring import RingReader
from commsan.readers.recording.slots import Decoder
from commsan.recorder import format
from commsan.recorder.writer import stacks
from commsan.recorder.writer.journal import Journal
from commsan.supervisor.ranks import rank_reader
from commsan.supervisor.ranks.spool import Spool

LATE_HANG = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(200):
    time.sleep(0.02)
    dist.all_reduce(torch.ones(4))
dist.recv(torch.ones(4), 1 - dist.get_rank())
"""


@pytest.fixture
def journal(tmp_path):
    made = Journal(str(tmp_path / "rank.ring"))
    made.set_sticky("world", "world", rank=0, size=1, address="here", nth=0)
    yield made
    made.ring.close()


@pytest.fixture
def reader(journal, tmp_path):
    made = RingReader(tmp_path / "rank.ring")
    yield made
    made.close()


def call(journal, outcome=format.DONE):
    signature = journal.signature(group="g", kind="barrier")
    journal.finish(journal.issue(signature, stacks.here()), outcome)


@pytest.fixture
def calm_spool(journal, tmp_path, monkeypatch):
    monkeypatch.setattr(RingReader, "has_writer", True)  # a process does not see its own lock
    monkeypatch.setattr(rank_reader, "_ACTIVE_NS", math.inf)
    spool = Spool(tmp_path)
    spool.drain()
    assert not spool.is_calm
    spool.take()
    call(journal)
    journal.mark("backward", stacks.here(), 0)
    journal.set_step(1, is_over=True)
    spool.drain()
    assert spool.is_calm
    return spool


@pytest.mark.parametrize("change", ["event", "failure", "quiet", "end"])
def test_anything_but_calls_and_steps_ends_the_calm(calm_spool, journal, monkeypatch, change):
    if change == "event":
        journal.event("timed_out", op=0)
    elif change == "failure":
        call(journal, format.FAILED)
    elif change == "quiet":
        monkeypatch.setattr(rank_reader, "_ACTIVE_NS", 0)
    else:
        monkeypatch.setattr(RingReader, "has_writer", False)
    calm_spool.drain()
    assert not calm_spool.is_calm


def test_a_burst_shows_without_reading_it_in_every_lap_of_the_ring(journal, reader):
    for _ in range(5):
        while reader.read(is_over=False)[2]:
            pass
        assert not reader.has_unread(0) and not reader.has_unread(100_000)
        for _ in range(100_000):
            journal.ring.put(format.DONE)
        assert reader.has_unread(99_999) and not reader.has_unread(100_000)


def test_an_event_may_hold_what_strict_json_forbids(journal, reader):
    fields = {"text": "bad \udcff name", "number": math.inf, "large": 1 << 70}
    journal.event("odd", **fields)
    events = []
    list(Decoder(events.append).records(*reader.read(is_over=False)[1:]))
    assert events[-1] == {"event": "odd", **fields}


@pytest.mark.parametrize(("is_idle", "handler"), [(True, "present"), (False, "none")])
def test_handlers_are_looked_for_only_in_a_rank_that_may_wait(journal, reader, is_idle, handler):
    try:
        stack = journal.stack_id(stacks.here())
    except RuntimeError:
        return
    thread = {"main": True, "stack": stack, "waiting": [], "may_time_out": False}
    journal.event("sample", after=-1, idle=is_idle, threads=[thread], device_busy=[])
    history = History("rank")
    history.feed(*reader.read(is_over=False)[1:])
    assert [each.handler for each in history.summary(time.monotonic_ns()).threads] == [handler]


def test_a_hang_after_a_calm_is_proven_and_stopped(tmp_path):
    (tmp_path / "job.py").write_text(LATE_HANG)
    job = sanitize(torchrun(2, "job.py"), tmp_path)
    assert only_error(job, "deadlock.cycle", [0, 1])["certainty"] == "proven"
