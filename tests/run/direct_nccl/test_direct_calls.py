"""Jobs that call the real libnccl themselves, recorded by the plugin."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import real_nccl
from fault_suite import PYTHON
from jobs import assert_unharmed, marked_lines, only_error, sanitize
from msgspec.structs import force_setattr
from ports import free_port

import commsan
from commsan.model.recording import NodeState
from commsan.readers.recording import limits, stored
from commsan.readers.recording.device_tracks import last_kernels
from commsan.readers.source import Unreadable

PROGRAMS = Path(__file__).with_name("programs.py")
LOOKALIKES = Path(__file__).with_name("lookalikes.py")
TIMED = Path(__file__).with_name("timed.py")
DEVICE = ("--nccl-plugin", "device")
RING = {"NCCL_ALGO": "Ring"}
STOP = ("--on-hang", "stop")
LIMIT = ("--stall-limit", "3")
RELEASES = real_nccl.releases(oldest="2.27")
WITH_CALL_EVENTS = real_nccl.releases(oldest="2.28")
longer = pytest.mark.frameworks


@pytest.fixture
def run(tmp_path):
    def run(program, ranks, *flags, release="nccl", bare=False, env=None, python=PYTHON):
        words = program if isinstance(program, list) else [python, PROGRAMS, *program.split()]
        command = real_nccl.ranks(ranks, *words, options=["--bare"] * bare) if ranks else words
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        variables = real_nccl.environment(release) | meeting | (env or {})
        return sanitize(list(map(str, command)), tmp_path, *flags, env=variables, timeout=120)

    return run


def lines_of(finding):
    sites = [*finding["sites"], *(side["site"] for side in finding["sides"] if side.get("site"))]
    return {site["line"] for site in sites if site["file"] == str(PROGRAMS)}


def groups_of(job):
    return [(g["description"], g["ranks"], g["ops"]) for g in job.report["groups"]]


def like_torchs_library(tmp_path, release="nccl", name="libtorch_cuda.so"):
    library = tmp_path / name
    headers = Path(real_nccl.__file__).with_name("c")
    nccl = real_nccl.environment(release)["REAL_NCCL_LIBRARY"]
    source = PROGRAMS.with_name("backend.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{headers}", source, nccl, "-o", library], check=True
    )
    return library


def gaps_of(job):
    return [gap["summary"] for gap in job.report["gaps"]]


@pytest.mark.parametrize("release", RELEASES)
def test_a_correct_job_is_counted_exactly_without_torch(run, release):
    job = run("correct", 4, release=release)

    assert_unharmed(job)
    # Each step has five collectives, an all_to_all as 12 messages, and four in a ring.
    assert sorted(groups_of(job)) == [
        ("", [2, 0], 9),
        ("", [3, 1], 9),
        ("model", [0, 1, 2, 3], 189),
    ]
    assert gaps_of(job) == []


@pytest.mark.parametrize("release", RELEASES)
def test_ranks_may_differ_in_ways_that_nccl_allows(run, release):
    assert_unharmed(run("correct_but_unalike", 2, *STOP, release=release))


@pytest.mark.parametrize("release", RELEASES)
def test_replays_are_a_gap_by_default(run, release):
    job = run("correct_with_graphs", 2, release=release)

    assert gaps_of(job) == ["may also communicate through CUDA graph replays, which is not checked"]
    assert_unharmed(job)


@pytest.mark.parametrize("release", RELEASES)
def test_replays_meet_plain_calls_with_events_from_the_device(run, release):
    job = run("correct_with_graphs", 2, *DEVICE, release=release)

    assert_unharmed(job)
    assert (groups_of(job), gaps_of(job)) == ([("", [0, 1], 16)], [])


@longer
def test_a_long_job_stays_in_step(run):
    job = run("correct_in_many_segments", 2)

    assert_unharmed(job)
    assert groups_of(job) == [("", [0, 1], 20_000)]


def test_a_rank_goes_on_after_destroying_torchs_groups(run):
    assert_unharmed(run("correct_after_torch", 2, *STOP, *DEVICE))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("program", "ranks", "cause", "culprits"),
    [
        ("size_mismatch", 3, "collective.shape-mismatch", [1]),
        ("other_collective", 3, "collective.op-mismatch", [2]),
        ("message_dtype", 2, "p2p.dtype-mismatch", [0, 1]),
        pytest.param("root_in_a_split", 4, "collective.arg-mismatch", [3], marks=longer),
        ("late_mismatch", 2, "collective.shape-mismatch", [0, 1]),
    ],
)
def test_a_mismatch_is_proven_at_its_line(run, program, ranks, cause, culprits, release):
    job = run(program, ranks, release=release, bare=program == "other_collective")

    error = only_error(job, cause, culprits)
    assert error["certainty"] == ("likely" if release == "nccl-2.27" else "proven")
    assert marked_lines(PROGRAMS, program) <= lines_of(error)
    later = commsan.diagnose([job.out]).root_cause
    assert (later.cause, list(later.ranks), later.summary) == (cause, culprits, error["summary"])


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=longer) for n in range(1, 8))])
def test_the_culprit_of_a_generated_job_is_named_by_its_global_rank(run, seed):
    job = run(f"generated {seed}", 4)

    culprit, number, *members = map(int, job.stdout.split())
    error = only_error(job, "collective.shape-mismatch", [culprit])
    assert f"collective {number}" in error["context"][0]
    assert groups_of(job) == [("", members, 120)]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("program", "flags"), [("skipped_and_ended", ()), ("absent", LIMIT)])
def test_an_absent_rank_is_likely_without_the_device(run, program, flags, release):
    job = run(program, 3, *flags, release=release)

    error = only_error(job, "collective.missing-rank", [1])
    assert error["certainty"] == "likely"
    assert marked_lines(PROGRAMS, program) <= lines_of(error)


@pytest.mark.parametrize("release", RELEASES)
def test_the_device_proves_a_hang(run, release):
    job = run("absent_and_gone", 2, *DEVICE, *STOP, release=release)

    error = only_error(job, "collective.missing-rank", [1])
    assert error["certainty"] == "proven"
    assert marked_lines(PROGRAMS, "absent_and_gone") <= lines_of(error)


@pytest.mark.parametrize("release", WITH_CALL_EVENTS)
@pytest.mark.parametrize(
    ("ranks", "culprits", "certainty"),
    [(2, [1], "likely"), pytest.param(3, [1, 2], "possible", marks=longer)],
)
def test_a_first_message_waits_for_a_peer_that_nccl_has_not_named(
    run, ranks, culprits, certainty, release
):
    job = run("first_message_unanswered", ranks, *LIMIT, release=release)

    error = only_error(job, "p2p.unmatched", culprits)
    assert error["certainty"] == certainty
    assert lines_of(error) == marked_lines(PROGRAMS, "first_message_unanswered")


def test_an_exception_is_the_cause_of_the_wait(run):
    error = only_error(run("raises", 2), "process.exception", [1])

    assert lines_of(error) == marked_lines(PROGRAMS, "raises")


@pytest.mark.parametrize("release", WITH_CALL_EVENTS)
def test_a_skipped_replay_is_shown_at_its_capture(run, release):
    job = run("skipped_replay", 2, *DEVICE, *LIMIT, release=release)

    error = only_error(job, "collective.missing-rank", [1])
    assert marked_lines(PROGRAMS, "skipped_replay") <= lines_of(error)
    assert "all_gather #3" in error["summary"]


def test_a_cycle_through_torch_and_nccl_is_proven(run):
    job = run("crossed_with_torch", 2, *DEVICE, *STOP)

    (error,) = job.errors
    assert error["certainty"] == "proven"
    assert marked_lines(PROGRAMS, "crossed_with_torch") <= lines_of(error)


@longer
def test_a_communicator_may_span_worlds(run):
    (error,) = run("two_worlds", 2).errors

    assert error["summary"].startswith("in group weights, which spans worlds, member 0 passes")
    assert lines_of(error) == marked_lines(PROGRAMS, "two_worlds")


def test_a_member_without_the_plugin_is_a_gap_and_no_culprit(run):
    unset = 'test "$RANK" = 1 && unset COMMSAN_NCCL_SPOOL; exec "$@"'
    job = run(["sh", "-c", unset, "sh", PYTHON, PROGRAMS, "correct_but_unalike"], 2)

    assert_unharmed(job)
    assert any("1 of its 2 members left no recording" in gap for gap in gaps_of(job))


def test_one_process_may_drive_several_devices(run):
    error = only_error(run("several_devices", 0), "collective.shape-mismatch", [2])

    assert lines_of(error) == marked_lines(PROGRAMS, "several_devices")


@pytest.mark.parametrize(
    ("arguments", "flags", "cause"),
    [([], (), "collective.shape-mismatch"), (["absent"], LIMIT, "collective.missing-rank")],
)
def test_a_rank_needs_no_python(run, tmp_path, arguments, flags, cause):
    program = real_nccl.compile_program(PROGRAMS.with_name("mismatch.c"), tmp_path / "rank")

    only_error(run([program, *arguments], 3, *flags, bare=True), cause, [1])


def test_a_file_may_have_any_name(run, tmp_path):
    program = shutil.copy(PROGRAMS, tmp_path / 'mod\\èle "模型" 🙂.py')

    error = only_error(run([PYTHON, program, "message_dtype"], 2), "p2p.dtype-mismatch", [0, 1])
    assert {site["file"] for site in error["sites"]} == {str(program)}


@pytest.mark.parametrize("release", RELEASES)
def test_torchs_calls_are_counted_once_and_tied_to_their_groups(run, tmp_path, release):
    library = like_torchs_library(tmp_path, release)
    words = [sys.executable, "-m", "nccl_stand_in", PROGRAMS, "through_torch", library]
    job = run(words, 2, release=release, env={"NCCL_STAND_IN": "nccl"})

    assert_unharmed(job)
    groups = {group["description"]: group for group in job.report["groups"]}
    counts = {name: group["ops"] for name, group in groups.items()}
    assert counts == {"default_pg": 2, "pairs": 2, "pairs, called directly": 1}
    assert groups["pairs"]["communicators"] == [groups["pairs, called directly"]["name"]]
    assert len({*groups["default_pg"]["communicators"], *groups["pairs"]["communicators"]}) == 2


@pytest.mark.parametrize("mode", ["calls", pytest.param("off", marks=longer)])
def test_an_adapter_names_a_communicator_or_reports_its_traffic(run, mode):
    job = run("named_by_an_adapter", 2, "--nccl-plugin", mode)

    is_named = ("tp", [0, 1], 1) in groups_of(job)
    is_unseen = any("a library's NCCL" in gap for gap in gaps_of(job))
    assert (is_named, is_unseen) == (mode == "calls", mode == "off")


def test_calls_that_neither_recorder_counts_are_a_gap(run, tmp_path):
    job = run(f"past_the_recorder {like_torchs_library(tmp_path)}", 2)

    assert_unharmed(job)
    assert any("process groups made outside" in gap for gap in gaps_of(job))


def test_members_on_several_nodes_are_brought_together(tmp_path):
    def node(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "3", "MEETING": str(tmp_path)}
        env = real_nccl.environment() | {f"REAL_NCCL_{name}": v for name, v in place.items()}
        return sanitize([PYTHON, PROGRAMS, "size_mismatch"], tmp_path, "--run-id", "one", env=env)

    real_nccl.environment()  # a thread could not skip the test
    with ThreadPoolExecutor(3) as pool:
        nodes = list(pool.map(node, range(3)))

    error = commsan.diagnose([nodes[0].out]).root_cause
    assert (error.cause, error.ranks, error.certainty) == (
        "collective.shape-mismatch",
        (1,),
        "proven",
    )
    assert [each["summary"] for each in nodes[0].errors] == [error.summary]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("program", "bare"),
    [
        ("overlapping_pairs", False),
        pytest.param("overlapping_pairs", True, marks=longer),
        pytest.param("shrunk_in_turns", False, marks=longer),
    ],
)
def test_communicators_with_one_id_are_not_taken_for_one(run, program, bare, release):
    env = {"NCCL_COMM_ID": f"127.0.0.1:{free_port()}"} if program == "overlapping_pairs" else {}
    job = run([PYTHON, LOOKALIKES, program], 3, release=release, bare=bare, env=env)

    assert_unharmed(job)
    assert any("communicators that share an id" in gap for gap in gaps_of(job))
    assert groups_of(job) == ([] if env else [("", [0, 1, 2], 1)])


def test_a_second_communicator_does_not_change_what_counts_in_the_first(run, tmp_path):
    job = run([PYTHON, LOOKALIKES, "unregistered_group", like_torchs_library(tmp_path)], 3)

    assert_unharmed(job)
    assert (groups_of(job), gaps_of(job)) == ([("", [0, 1, 2], 1)], [])


@pytest.mark.parametrize(
    "name", ["libtorch_cuda.so", pytest.param("libtorch_hip.so", marks=longer)]
)
def test_calls_that_only_one_member_counts_are_a_gap(run, tmp_path, name):
    library = like_torchs_library(tmp_path, name=name)
    job = run([PYTHON, LOOKALIKES, "group_of_trainer_and_engine", library], 2)

    assert_unharmed(job)
    assert any("only some members record" in gap for gap in gaps_of(job))


def test_ranks_may_recognise_a_third_partys_backend_at_different_times(run):
    assert_unharmed(run([PYTHON, LOOKALIKES, "third_partys_backend"], 3))


def test_broadcasts_that_nccl_merges_in_a_graph_are_not_missed_calls(run):
    assert_unharmed(run([PYTHON, LOOKALIKES, "merged_broadcasts"], 2, *DEVICE))


def test_a_receive_that_is_left_at_a_good_end_is_only_a_warning(run):
    job = run([PYTHON, LOOKALIKES, "idle_worker"], 2)

    assert job.status == 0
    assert [each["severity"] for each in job.having("p2p.unmatched")] == ["warning"]


def test_a_signal_to_a_process_with_several_devices_is_no_crash(run):
    job = run([PYTHON, LOOKALIKES, "ended_on_several_devices"], 0)

    assert (job.status, job.having("process.crash")) == (128 + signal.SIGTERM, [])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=longer)])
def test_workers_do_not_take_the_rank_that_they_inherit(run, method):
    job = run([PYTHON, LOOKALIKES, "mismatch_among_workers", method], 2)

    assert only_error(job, "collective.shape-mismatch", [0, 1])["certainty"] == "proven"
    assert gaps_of(job) == []


def test_a_message_that_nccl_drops_does_not_end_the_checks(run):
    job = run([PYTHON, LOOKALIKES, "mismatch_after_a_dropped_message"], 2)

    assert only_error(job, "collective.shape-mismatch", [0, 1])["certainty"] == "proven"


def test_damage_to_the_plugins_records_gives_no_traceback(run):
    job = run([PYTHON, LOOKALIKES, "mismatch_long_before_the_end"], 2)
    only_error(job, "collective.shape-mismatch", [0, 1])

    for segment in job.out.rglob("*.segment"):
        segment.write_bytes(segment.read_bytes().replace(b'"peer":1', b'"peer":9'))
    assert all(9 not in each.ranks for each in commsan.diagnose([job.out]).findings)

    (path,) = job.out.rglob(stored.STATE_FILE)
    state = stored.decode(path.read_bytes(), NodeState)
    force_setattr(state.ranks[0].nccl.lanes[0].last, "group", "libnccl/1")
    with pytest.raises(Unreadable, match="another communicator"):
        limits.check_state(state)


def slowness_of(job):
    found = (each for each in job.report["findings"] if each["cause"] == "process.slow")
    return [(f["slowness"]["kind"], f["ranks"], round(f["slowness"]["gain"], 1)) for f in found]


@pytest.mark.parametrize("release", RELEASES)
def test_all_parties_time_each_kind_of_kernel_under_one_number(run, release):
    job = run([PYTHON, TIMED, "every_kind"], 2, *DEVICE, release=release)

    assert_unharmed(job)
    ranks = [last_kernels([path], 0, 1) for path in job.out.glob("*/*/*-kernels.*.segment")]
    common = [("all_reduce", 1), ("all_gather", 2), ("broadcast", 3), ("send", 1), ("recv", 1)]
    common += [("reduce_scatter", 4), ("reduce_scatter", 5)]
    assert sorted(sorted((k.op.kind, k.seq) for k in each) for each in ranks) == [
        sorted([*common, (kind, 2)]) for kind in ("recv", "send")
    ]
    for kernels in ranks:
        first = min(kernels, key=lambda kernel: kernel.launched)
        assert (first.began % 10**9, first.ended - first.began) == (1_000_000, 500_000)
        assert all(kernel.may_overlap for kernel in kernels if kernel is not first)
        assert first.may_overlap == (release == "nccl-2.27")
        replays = {kernel.seq for kernel in kernels if kernel.may_be_replayed}
        assert replays == (set() if release == "nccl-2.27" else {4, 5})


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("direct 100,300,100", [("rank", [1], 2.0)]),
        ("direct 300,300", []),
        pytest.param("pipeline 100,300,100", [("stage", [1], 2.0)], marks=longer),
    ],
)
def test_a_slow_device_is_named_although_its_host_is_quick(run, program, expected):
    job = run([PYTHON, TIMED, *program.split()], program.count(",") + 1, *DEVICE, env=RING)

    assert_unharmed(job)
    assert slowness_of(job) == expected
    assert (job.report["timing"]["source"], job.report["timing"]["latest_step_s"]) == (
        "device",
        0.4,
    )


def test_a_small_tree_is_not_timed_as_its_kernel_may_end_early(run):
    job = run([PYTHON, TIMED, "trees"], 2, *DEVICE, env={"NCCL_ALGO": "allreduce:Tree"})

    assert_unharmed(job)
    ranks = [last_kernels([path], 0, 1) for path in job.out.glob("*/*/*-kernels.*.segment")]
    assert [[(k.op.kind, k.seq) for k in each] for each in ranks] == [[("all_gather", 2)]] * 2


@pytest.mark.parametrize("release", RELEASES)
def test_torchs_kernels_are_timed_in_its_steps(run, tmp_path, release):
    # On a crowded machine a slow rank is named only once it has cost ten seconds.
    words = ["through_torch", "300,900", like_torchs_library(tmp_path, release)]
    words = [sys.executable, "-m", "nccl_stand_in", TIMED, *words]
    job = run(words, 2, *DEVICE, release=release, env={"NCCL_STAND_IN": "nccl", **RING})

    assert_unharmed(job)
    assert ("rank", [1], 2.5) in slowness_of(job)
    assert groups_of(job) == [("default_pg", [0, 1], 48)]
    later = commsan.diagnose([job.out]).timing
    assert (later.source, later.is_inferred, later.step) == ("device", False, 23)
    times = [(each.work_s, each.waiting_s, each.transfer_s) for each in later.ranks]
    assert times == [pytest.approx(each, abs=1e-4) for each in ((0.3, 0.6, 0.1), (0.9, 0, 0.1))]
