"""A log gives the same verdict however it was labelled, wrapped or saved."""

import contextlib
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logged import (
    LOST,
    OOM,
    STEPS,
    agent_failure,
    init,
    nccl,
    prefixed,
    read,
    report,
    table,
    traceback,
    verdict,
)

from commsan.knowledge.signatures.catalogue import SIGNATURES
from commsan.readers.logs import text as text_module
from commsan.readers.logs.reader import LogReader
from commsan.readers.source import Source, Unreadable

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=150)
JOB = STEPS + traceback("KeyError: 'étiquette'", 5) + traceback(LOST, 2, line=27)


def docker(text):
    return "".join(json.dumps({"log": f"{line}\n"}) + "\n" for line in text.splitlines())


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16, cut short": lambda text: text.encode("utf-16")[:-1],
    "utf-32": lambda text: text.encode("utf-32"),
    "hole at the start": lambda text: "\0" * 4096 + text,
    "invalid bytes": lambda text: b"\xff\xfa" + text.encode().replace(b"step 2", b"\xc3"),
    "hole": lambda text: text.replace("step 3", "\0" * 5000),
    "colour": lambda text: prefixed("\x1b[1;36m", text).replace("Key", "\x1b[0mKey"),
    "pasted colour": lambda text: prefixed("^[[36m", text),
    "docker json": docker,
    "no last newline": str.rstrip,
    "slurm": lambda text: prefixed(" 0: ", text),
    "pdsh": lambda text: prefixed("gpu-07: ", text),
    "compose": lambda text: prefixed("trainer-1  | ", text),
    "kubectl": lambda text: prefixed("[pod/job-0/main] 2026-01-05T10:00:00.123456789Z ", text),
    "cri": lambda text: prefixed("2026-01-05T10:00:00.1Z stderr F ", text),
    "ray": lambda text: prefixed("(Worker(a-1) pid=41, ip=10.0.0.7) ", text),
    "vllm": lambda text: prefixed("(EngineCore pid=4) ERROR 01-05 10:00:00 [core.py:12] ", text),
    "tee": lambda text: prefixed("1: [default1]:", text),
    "titan": lambda text: prefixed("[rank1]:", text),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_does_not_change_the_verdict(form):
    root = report(FORMS[form](JOB)).root_cause
    assert (root.summary, root.ranks) == ("rank 5 raised KeyError: 'étiquette'", (5,))
    assert (root.sites[0].line, root.sites[0].code) == (26, "loss = step(batch)")
    assert root.evidence[0].line == 15
    assert root.fallout[0].ranks == (2,)


@pytest.mark.parametrize(
    ("log", "ranks"),
    [
        (f"[1,6]<stderr>:{OOM}", (6,)),
        (f"(VllmWorker rank=3 pid=9) ERROR 01-05 10:00:00 [x.py:1] {OOM}", (3,)),
        (f"[2026-01-05 10:00:00 TP3] {OOM}", (3,)),
        (f"[2026-01-05 10:00:00 PP1 TP3] {OOM}", ()),
        (f"(Worker_PP1_TP3 pid=9) {OOM}", ()),
        (f"[default1]:{OOM}", ()),
        (f"[rank1]:{OOM}", ()),
        (f"[default1]:{OOM}\n{table(8, 0, -15)}", (9,)),
        (f"1: [rank9]: ValueError is not here\n1: {OOM}", ()),
        (f"1: {OOM}\n1: {agent_failure(3, 1)}", ()),
        (f"{OOM}\n{agent_failure(3, 1)}{table(11, 3, 1)}", (11,)),
        (f"{init(3, 4)}gpu1:103:110 [1] alloc.h:1 NCCL WARN Cuda failure 'out of memory'", (3,)),
    ],
)
def test_only_global_ranks_are_named(log, ranks):
    assert verdict(log) == ("process.device-oom", ranks)


def test_a_task_number_taken_as_a_rank_is_said_to_be():
    root = report(f"12: {OOM}").root_cause
    assert (root.ranks, root.certainty) == ((12,), "likely")
    assert "task number" in root.context[0]


def test_a_local_rank_is_called_local():
    assert report(agent_failure(3, -11)).root_cause.summary == "local rank 3 crashed with SIGSEGV"


def test_a_pod_is_no_host_until_the_log_names_its_node():
    fault = "gpu:9:9 [2] x.cc:1 NCCL WARN Cuda failure 'uncorrectable ECC error encountered'"
    log = prefixed("[pod/gpu/main] ", fault)
    root = report(log).root_cause
    assert (root.pods, root.hosts) == (("gpu",), ())
    root = report(f"[pod/gpu/main] NODE_NAME=rack4-n2\n{log}").root_cause
    assert (root.pods, root.hosts, root.gpus) == (("gpu",), ("rack4-n2",), ("rack4-n2:2",))


@pytest.mark.parametrize("joint", ["\n", ""])
def test_interleaved_tracebacks_keep_their_own_frames(joint):
    pairs = zip(traceback(LOST, 0, 27).splitlines(), traceback(OOM, 1).splitlines(), strict=True)
    root = report("\n".join(joint.join(pair) for pair in pairs)).root_cause
    assert (root.ranks, root.sites[0].line) == ((1,), 26)


def test_an_error_behind_a_progress_bar_keeps_its_label():
    bars = "".join(f"\r {n}%| | {n}/100 [00:01<00:09]" for n in range(5000))
    root = report(f"first\n7: {bars}{OOM}\n").root_cause
    assert (root.ranks, root.evidence[0].line) == ((7,), 2)


def test_an_excerpt_may_start_or_stop_inside_a_traceback():
    text = traceback("pkg.errors.BadShard: no. 7", 3)
    assert verdict(text[60:]) == ("process.exception", (3,))
    assert verdict(text.rpartition("[rank3]: pkg")[0])[0] == "error.unexplained"


def test_structured_records_give_rank_host_and_traceback():
    record = {"message": "failed", "rank": 6, "hostname": "gpu3", "exc_info": traceback(OOM)}
    root = report(f'{{"message": "hello"}}\n{json.dumps(record)}\n').root_cause
    assert (root.ranks, root.hosts, root.evidence[0].line) == ((6,), ("gpu3",), 2)


def test_log_dir_tree_gives_attempts_and_local_ranks():
    callstack = {"py_callstack": traceback("ValueError: bad"), "timestamp": "1"}
    error = json.dumps(
        {"message": {"message": "ValueError: bad", "extraInfo": callstack}}, indent=1
    )
    files = {
        "run/attempt_0/0/stderr.log": traceback(OOM, 8),
        "run/attempt_1/0/stderr.log": traceback(LOST, 8),
        "run/attempt_1/1/error.json": error,
    }
    root, earlier = report(files).findings
    assert (root.cause, root.ranks, root.attempt) == ("process.exception", (9,), 1)
    assert (earlier.cause, earlier.severity) == ("process.device-oom", "warning")


@pytest.mark.parametrize(("data", "why"), [(b"", "empty"), (bytes(range(256)) * 9, "binary")])
def test_what_is_no_log_is_refused(data, why):
    with pytest.raises(Unreadable, match=why):
        read({"x": data})


def test_a_very_long_line_is_read_around_its_error_and_is_a_gap():
    gaps = []
    logged = read({"job.log": "x " * 500_000 + OOM + " y" * 500_000}, gaps)
    assert logged.attempts[0].events[0].signature.cause == "process.device-oom"
    assert "16 KiB" in gaps[0].summary


def test_what_came_before_damage_still_counts():
    class Cut(io.BytesIO):
        def read(self, size=-1):
            if not (block := super().read(size)):
                raise Unreadable("is cut short")
            return block

    data = b"quiet\n" * 1_500_000 + traceback(OOM, 1).encode()
    reader = LogReader()
    with pytest.raises(Unreadable, match="cut short"):
        reader.read(Source("job.log.gz", data[:8192], Cut(data)))
    assert reader.finish([]).attempts[0].events[0].line == 1_500_008


def test_repeats_are_not_kept():
    assert len(read({"job.log": traceback(OOM, 1) * 500}).attempts[0].events) == 2


@QUICK
@given(st.integers(100, 900))
def test_chunk_boundaries_change_nothing(size):
    expected = report(JOB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "CHUNK_BYTES", size)
        assert report(JOB) == expected


PIECES = [s.example for s in SIGNATURES] + JOB.splitlines() + table(3, 1, -9).splitlines()


@QUICK
@given(st.lists(st.sampled_from(PIECES) | st.sampled_from(["\n", "\n", "\r", "1: "]) | st.text()))
def test_any_jumble_gives_a_report(pieces):
    with contextlib.suppress(Unreadable):
        assert all(finding.summary and finding.fix for finding in report("".join(pieces)).findings)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("lora/rank3.log", (3,)),
        ("rank_3/stderr.log", (3,)),
        ("lora_rank16.log", ()),
        ("rank_64_lr3e-4/train.log", ()),
        ("tp_rank_1_pp_rank_0.log", ()),
        ("machine_rank_1.log", ()),
        ("node-rank-1.log", ()),
    ],
)
def test_only_a_global_rank_is_taken_from_a_name(name, ranks):
    assert verdict({name: traceback(OOM)}) == ("process.device-oom", ranks)


@pytest.mark.parametrize(
    "text",
    [
        "[rank8]: ready\n[rank9]: ready\n" + traceback(OOM),
        prefixed("1: ", traceback(OOM) + "[ERROR] [launch.py:3:f] [] exits with return code = 1"),
        f"(EngineCore_DP1 pid=5) (Worker_TP1 pid=7) {OOM}\n",
    ],
)
def test_a_number_that_the_log_contradicts_is_no_rank(text):
    name = "rank1.log" if text.startswith("[rank8]") else "job.log"
    assert verdict({name: text}) == ("process.device-oom", ())


@pytest.mark.parametrize(("name", "hosts"), [("gpu1", ("gpu1",)), ("gpu10", ()), ("job", ())])
def test_files_named_after_a_host_are_its_own(name, hosts):
    files = {f"{name}.out": init(2, 4), f"{name}.err": traceback(OOM)}
    assert report(files).root_cause.hosts == hosts


@pytest.mark.parametrize(
    "line",
    [
        '+ grep -q "CUDA out of memory" job.log',
        "  restart_on ........ ['Segmentation fault', 'uncorrectable ECC error']",
        "tests/test_a.py::test_b[CUDA error: device-side assert triggered] PASSED",
    ],
)
def test_a_line_that_only_quotes_an_error_is_none(line):
    assert report(f"{line}\n").findings == ()


def test_a_setting_is_quoted_with_its_line():
    (finding,) = report("+ export NCCL_IB_TIMEOUT=99\n").findings
    assert [site.code for site in finding.sites] == ["+ export NCCL_IB_TIMEOUT=99"]


def test_a_nameless_communicator_of_every_rank_is_the_world():
    text = "".join(nccl(r, f"comm 0xa rank {r} nranks 2 cudaDev 0 - Init COMPLETE") for r in (0, 1))
    assert [(group.name, group.ranks) for group in report(text).groups] == [("world", (0, 1))]


def test_a_hosts_short_and_whole_names_are_one_node():
    log = prefixed("gpu2: ", f"[default1]:{OOM}\n{table(8, 0, -15, host='gpu2.cluster')}")
    assert verdict(log) == ("process.device-oom", (9,))


@pytest.mark.parametrize(
    "line",
    [
        "Failed: Cuda error /src/csrc/custom_all_reduce.cuh:455 'invalid argument'",
        "/src/nvshmem/src/host/topo/topo.cpp:469: [GPU 1] Peer GPU 8 is not accessible, exiting",
    ],
)
def test_what_cpp_prints_as_it_exits_takes_no_frames_from_an_earlier_traceback(line):
    earlier = traceback("ModuleNotFoundError: No module named 'extras'", top="load_plugins")
    root = report(f"{earlier}Loading the model\n{line}\n").root_cause
    assert root.cause.startswith("device.") and root.sites == ()
