import json
import os
import pickle
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_dumps import Recorder, pipeline
from simulated_jobs import Job, call

from commsan import diagnose
from commsan.model.errors import InputError

HUNG = Recorder(Job(*pipeline(2, 2, 3), frozen={3: 6}), lookahead=2)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def verdict(folder):
    return [(f.cause, f.ranks) for f in diagnose(folder).findings]


def gap_of(folder, name):
    return next(gap.summary for gap in diagnose(folder).gaps if gap.file == str(folder / name))


def as_torch_2_3(dump):
    kept = "record_id pg_id op_id profiling_name time_created_ns input_sizes output_sizes state"
    entries = [
        {key: entry[key] for key in [*kept.split(), "retired", "frames"]}
        | {"seq_id": entry["op_id"]}
        for entry in dump["entries"]
    ]
    config = {n: json.loads(row["ranks"]) for n, row in enumerate(dump["pg_config"].values())}
    return pickle.dumps({"entries": entries, "version": "1.4", "pg_config": config}, 2)


def as_torch_2_4(dump):
    entries = [{k: v for k, v in entry.items() if k != "timeout_ms"} for entry in dump["entries"]]
    return pickle.dumps({"entries": entries, "version": "2.1", "pg_config": dump["pg_config"]}, 2)


def as_json(dump):
    status = {k: {n: str(v) for n, v in row.items()} for k, row in dump["pg_status"].items()}
    entries = [
        {k: v for k, v in entry.items() if k != "frames"} | {"time_discovered_completed_ns": 0}
        for entry in dump["entries"]
    ]
    return json.dumps(dump | {"pg_status": status, "entries": entries}, sort_keys=True)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("nccl_trace_rank_{}", as_torch_2_3),
        ("nccl_trace_rank_{}", as_torch_2_4),
        ("comm_lib_trace_rank_{}", lambda dump: pickle.dumps(dump, 5)),
        ("_dump_{}.json", lambda dump: as_json(dump).encode()),
        ("job77_rank_{}_try2.txt", lambda dump: as_json(dump).encode("utf-8-sig")),
        ("trace{}", lambda dump: json.dumps(dump, indent=2).encode("utf-16")),
        ("trace{}", lambda dump: json.dumps(dump).encode("utf-32-le")),
        ("trace{}", lambda dump: json.dumps(dump).encode("utf-32-be")),
    ],
)
def test_every_schema_and_name_gives_the_same_verdict(tmp_path, name, encode):
    for rank in range(4):
        (tmp_path / name.format(rank)).write_bytes(encode(HUNG.dump(rank)))
    assert verdict(tmp_path) == [("collective.missing-rank", (3,))]


def test_a_pickle_that_asks_for_a_global_is_refused_and_nothing_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dumps = HUNG.write(tmp_path / "dumps")
    (dumps / "nccl_trace_rank_0").write_bytes(pickle.dumps(HUNG.dump(0) | {"version": Payload()}))
    assert "refused" in gap_of(dumps, "nccl_trace_rank_0")
    assert verdict(dumps) == [("collective.missing-rank", (3,))]
    assert not (tmp_path / "ran").exists()


def test_a_list_of_ranks_is_read_and_never_evaluated(tmp_path):
    dump = HUNG.dump(0)
    dump["pg_config"]["0"]["ranks"] = "__import__('os').mkdir(" + repr(str(tmp_path / "ran")) + ")"
    (HUNG.write(tmp_path) / "nccl_trace_rank_0").write_bytes(pickle.dumps(dump))
    diagnose(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (bytes(4096), "is empty"),
        (b"\x80\x02}(", "is truncated"),
        (as_json(HUNG.dump(0))[:700].encode(), "is truncated"),
        (pickle.dumps({"step": 7}), "is not a Flight Recorder dump"),
        (pickle.dumps(HUNG.dump(0) | {"entries": [1]}), "has fields that no known dump has"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "is damaged"),  # a memo of 32 GiB
        (b"\x80\x02}N" + b"\x85" * 1_000_000 + b"Ns.", "is damaged"),  # overflows the C stack
    ],
    ids=range(8),
)
def test_a_bad_file_is_a_gap_that_names_it(tmp_path, content, complaint):
    (HUNG.write(tmp_path) / "nccl_trace_rank_0").write_bytes(content)
    assert gap_of(tmp_path, "nccl_trace_rank_0").startswith(complaint)
    assert verdict(tmp_path) == [("collective.missing-rank", (3,))]


def test_a_folder_of_only_bad_dumps_is_an_error_that_names_one(tmp_path):
    (tmp_path / "rank_0").write_bytes(pickle.dumps(HUNG.dump(0))[:500])
    with pytest.raises(InputError, match="rank_0 is truncated"):
        diagnose(tmp_path)


def test_a_dump_whose_rank_cannot_be_told_is_a_gap(tmp_path):
    recorder = Recorder(Job([[call("barrier")]] * 2))
    (recorder.write(tmp_path) / "nccl_trace_rank_1").rename(tmp_path / "dump.pkl")
    assert gap_of(tmp_path, "dump.pkl") == "is the dump of an unknown rank"


def test_a_recorder_that_was_off_is_a_gap(tmp_path):
    (tmp_path / "rank_0").write_text('{"pg_config": {}, "pg_status": {}, "version": "2.4"}')
    assert [gap.summary for gap in diagnose(tmp_path).gaps] == ["the dumps hold no operation"]


def test_coalesced_collectives_count_as_one(tmp_path):
    recorder = Recorder(Job([[call("broadcast")] * 3] * 3, frozen={1: 2}), active_only=True)
    for rank in range(3):
        dump = recorder.dump(rank)
        template = Recorder(recorder.job).dump(0)["entries"][0]
        members = [
            template
            | {"profiling_name": "nccl:_broadcast_oop", "state": "scheduled", "record_id": n}
            for n in range(3)
        ]
        later = [entry | {"record_id": 5, "frames": []} for entry in dump["entries"]]
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump | {"entries": members + later}))
    assert verdict(tmp_path) == [("collective.missing-rank", (1,))]


def diagnose_with(data):
    with tempfile.TemporaryDirectory() as folder:
        (HUNG.write(Path(folder)) / "nccl_trace_rank_2").write_bytes(data)
        return diagnose(folder)


@seeded
@given(st.lists(st.tuples(st.integers(2, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_never_stop_the_report(damage):
    data = bytearray(pickle.dumps(HUNG.dump(2), 2))
    for offset, value in damage:
        data[offset % len(data)] = value
    assert diagnose_with(data).scope


@settings(seeded, max_examples=80)
@given(
    st.sampled_from(sorted(HUNG.dump(2)["entries"][0])),
    st.integers(-3, 0),
    st.sampled_from(
        [None, -1, 10**6, 2**70, 1.5, "", "nccl:send 0->9", [], [[-1]], ("9", "x"), {}]
    ),
)
def test_a_wrong_field_never_stops_the_report(field, position, value):
    dump = HUNG.dump(2)
    dump["entries"][position][field] = value
    assert diagnose_with(pickle.dumps(dump)).scope


def test_collectives_are_not_paired_where_batches_of_messages_advanced_their_counter(tmp_path):
    programs, groups = pipeline(3, 1, 2)
    ending = [call("broadcast", "pp0"), call("all_reduce", "pp0")] * 5
    recorder = Recorder(Job([[*program, *ending] for program in programs], groups), batched=True)
    for rank in range(3):
        dump = recorder.dump(rank)
        for entry in dump["entries"]:
            entry["collective_seq_id"] += entry["p2p_seq_id"] + (rank == 1 and entry["pg_id"] == 2)
            entry["p2p_seq_id"] = 0
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump))
    assert verdict(tmp_path) == []
