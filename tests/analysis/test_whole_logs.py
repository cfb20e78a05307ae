"""A whole log is judged by how the job ended. Each fault has look-alikes that stay quiet."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logged import (
    LOST,
    OOM,
    STEPS,
    agent_failure,
    init,
    prefixed,
    report,
    table,
    timeout,
    traceback,
    verdict,
)

from commsan.analysis.verdict.action import with_action
from commsan.readers.logs import text as text_module

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=60)
START = "Reading the configuration from conf/base.yaml\n"
ENDED = "Training completed\n"
CHATTER = "".join(f"  (layer{n}): Linear(in_features=8, out_features=8)\n" for n in range(150))
KEY_ERROR, NAME_ERROR = traceback("KeyError: 1"), traceback("NameError: name 'x' is not defined")
CANCELLED = "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-05T12:10:00 ***\n"
TIME_LIMIT = CANCELLED.replace(" ***\n", " DUE TO TIME LIMIT ***\n")
SIGTERM = "*** SIGTERM received at time=1767607800 on cpu 5 ***\n"
NO_DRIVER = "System has unsupported display driver / cuda driver combination\n"
READY = "INFO:     Application startup complete.\n"
ANSWERS = "".join(f'INFO: 10.0.0.4:{port} - "POST /v1 HTTP/1.1" 200 OK\n' for port in range(70, 99))
BARS = "".join(f"\r{n}%|#  | {n}/100 [00:0{n}<01:00,  1.0it/s]" for n in range(1, 9))
MISSING = traceback("FileNotFoundError: [Errno 2] No such file or directory: 'out/checkpoint.pt'")


def timed_steps(minute, count=6):
    return "".join(
        f"2026-01-05 10:{minute:02}:{n:02},000 - INFO - step {n} loss 2.{n}\n" for n in range(count)
    )


def raised_in(path, function, error):
    return f'Traceback (most recent call last):\n  File "{path}", line 5, in {function}\n{error}\n'


def lost_store(second):
    return (
        f"[rank1]:[W105 10:{second // 60:02}:{second % 60:02}.1 TCPStore.cpp:1] recvValue failed\n"
    )


def losses(*values):
    return "".join(f"step {n} loss {value}\n" for n, value in enumerate(values, 1))


FAILED = {
    "the last of two launches": (START + traceback(OOM) + START + NAME_ERROR, "NameError"),
    "a launch that trains before it fails": (traceback(OOM) + STEPS + NAME_ERROR, "NameError"),
    "a rank that fails twice": (
        START + traceback(OOM, 1) + START + traceback("KeyError: 1", 1),
        "KeyError",
    ),
    "a launch that cannot compile": (
        traceback(OOM) + '  File "train.py", line 3\nSyntaxError: invalid syntax\n',
        "SyntaxError",
    ),
    "a signal in the second launch": (
        START + traceback(OOM, 1) + agent_failure(1, 1) + table(1, 1, 1) + START + STEPS + SIGTERM,
        "signal from outside",
    ),
    "slower ranks that are still starting": (
        START + traceback("KeyError: 1", 3) + START + traceback(LOST, 0),
        "KeyError",
    ),
    "a rank that works on after its peer has died": (traceback(OOM, 1) + BARS, "out of GPU memory"),
    "steps that were printed before the failure": (
        traceback(OOM, 1) + agent_failure(1, 1) + timeout(0) + timed_steps(9),
        "out of GPU memory",
    ),
    "the buffer of python -m": (
        raised_in("<frozen runpy>", "_run_module_as_main", "KeyError: 1") + START + STEPS,
        "KeyError",
    ),
    "another node's log, joined on": (
        START + STEPS + traceback(OOM, 1) + table(1, 1, 1) + START + STEPS + traceback(LOST, 9),
        "out of GPU memory",
    ),
    "the script's own last word": (STEPS + KEY_ERROR + ENDED + "Job finished\n", "KeyError"),
    "a tracker's summary": (
        KEY_ERROR + "wandb: train/epoch 3\nwandb: train/step 90\nwandb: train/loss 1.2\n",
        "KeyError",
    ),
    "Hydra's shortened traceback": (
        "Error executing job with overrides: []\n" + traceback("KeyError: 1", top="main") + ENDED,
        "KeyError",
    ),
    "steps in the scheduler's grace period": (STEPS + CANCELLED + STEPS * 30, "cancelled"),
    "a buffer that is emptied at the time limit": (
        START + TIME_LIMIT + START + STEPS,
        "time limit",
    ),
    "an evaluation after training has died": (
        STEPS + traceback(OOM) + BARS.replace("\r", "\rEvaluating: "),
        "out of GPU memory",
    ),
    "nested bars that close": (
        KEY_ERROR + "".join(f"| 1/{total} [00:01<01:00]\n" for total in (5, 10, 90)),
        "KeyError",
    ),
    "another node's buffer": (
        STEPS + traceback(OOM, 9) + table(9, 1, 1) + STEPS.replace("step ", "step 1") + CANCELLED,
        "out of GPU memory",
    ),
    "the .out file joined on after the .err file": (
        traceback(OOM, 1) + table(1, 1, 1) + START + STEPS,
        "out of GPU memory",
    ),
    "a kill while the model is saved": (STEPS + ENDED + "Killed\n", "SIGKILL"),
    "a signal after one epoch's end": (STEPS + "Finished training epoch 3\n" + SIGTERM, "signal"),
    "a job that is cancelled after training": (STEPS + ENDED + CANCELLED, "cancelled"),
    "LSF's report before the output": (
        "TERM_MEMLIMIT: job killed\nThe output (if any) follows:\n" + START + STEPS * 50,
        "memory limit",
    ),
    "a last handler, and then the script's echo": (
        STEPS + traceback(OOM, top="main") + "Job finished\n",
        "out of GPU memory",
    ),
    "a script without functions": (
        "".join(
            prefixed(f"[rank{rank}]: ", raised_in("a.py", "<module>", error))
            for rank, error in [(1, "KeyError: 1"), (0, "FileNotFoundError: x")]
        ),
        "KeyError",
    ),
    "a later command that misses the checkpoint": (
        START + traceback(OOM) + START + MISSING,
        "out of GPU memory",
    ),
    "the shell's word after a bar": (f"{BARS}Killed\n", "SIGKILL"),
    "the shell's word alone": (STEPS + "Terminated\n", "Terminated"),
    "an evaluation that is stopped": (STEPS + ENDED + BARS + "\n" + SIGTERM, "signal from outside"),
    "a step amid much other output": (
        "a:1:1 [0] x.cc:1 NCCL WARN NET/OFI No symbol\n"
        + CHATTER * 9
        + "step 1\n"
        + CHATTER * 9
        + SIGTERM,
        "signal from outside",
    ),
    "a quote in the environment": (f"STATUS={NO_DRIVER}{KEY_ERROR}", "KeyError"),
    "the environment as JSON": (f'  "STATUS": "{NO_DRIVER}{KEY_ERROR}', "KeyError"),
    "the word of another shell": (STEPS + "zsh: terminated  python train.py\n", "terminated"),
    "a start-up error that steps disprove": (NO_DRIVER + "step 1\n" + KEY_ERROR, "KeyError"),
    "a tool's complaint before the script": ("CondaError: Run 'init'\n" + KEY_ERROR, "KeyError"),
    "streams that open after the engine has died": (
        READY + "Scheduler hit an exception: " + traceback("KeyError: 1", top="run") + ANSWERS,
        "KeyError",
    ),
    "a server's time limit": (READY + ANSWERS + TIME_LIMIT, "time limit"),
    "a parent that passes on its worker's error": (
        prefixed("(Worker pid=8) ", traceback("ValueError: bad block size", top="loop"))
        + prefixed("(Core pid=7) ", traceback("RuntimeError: worker said 'bad block size'")),
        "ValueError",
    ),
    "a caught out-of-memory error that leaves the others waiting": (
        STEPS + "[rank2]: WARNING: CUDA out of memory, skipping this batch\n" + timeout(0),
        "rank 2 ran out of GPU memory",
    ),
    "a crash behind a barrier": (
        traceback("RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 9 ms", 0)
        + agent_failure(3, -11),
        "SIGSEGV",
    ),
    "a step that srun cancels after a crash": (
        "srun: error: gpu1: task 0: Aborted\n" + CANCELLED.replace("JOB 7", "STEP 7.0"),
        "SIGABRT",
    ),
    "a kernel that faults because it timed out": (
        traceback("RuntimeError: CUDA error: unspecified launch failure", 1)
        + "DeepEP dispatch NVL receiver timeout, channel: 0, RDMA: 1\n",
        "timed out in DeepEP",
    ),
    "a store that stays lost": (STEPS + lost_store(0) + lost_store(300), "lost the connection"),
    "a crash at exit": (STEPS + ENDED + agent_failure(1, -11), "SIGSEGV"),
    "ranks' writes that ran together": (
        traceback("KeyErrorKeyError: : 'no such column''no such column'"),
        "raised KeyError: 'no such column'",
    ),
    "a class that looks like a host": (traceback("cv2.error: empty image"), "cv2.error"),
}


@pytest.mark.parametrize("case", FAILED)
def test_the_root_cause_explains_the_ending(case):
    log, words = FAILED[case]
    (error,) = [finding for finding in report(log).findings if finding.severity == "error"]
    assert words in error.summary


HEALTHY = {
    "a failed launch, then a full one": START + KEY_ERROR + START + STEPS + ENDED,
    "a killed launch, then one that is running": STEPS + "Killed\n" + START + STEPS,
    "a rejected command line, then a run": "train.py: error: unrecognized arguments: -x\n" + BARS,
    "a launcher that gave up, and later steps": (
        traceback(OOM, 1) + agent_failure(1, 1) + table(1, 1, 1) + timed_steps(30, 2)
    ),
    "an exception that every step catches": (
        "".join(traceback("ValueError: no answer", top="score") + f"step {n}\n" for n in range(3))
        + traceback("ValueError: no answer", top="score")
    ),
    "a job that was requeued": (
        START + STEPS + CANCELLED.replace(" ***\n", " DUE TO PREEMPTION ***\n") + START + STEPS
    ),
    "a background step that ends with the script": STEPS + ENDED + CANCELLED.replace("JOB", "STEP"),
    "NumPy's complaint": raised_in("train.py", "<module>", "AttributeError: _ARRAY_API not found"),
    "an exception that a model wrote": "ValueError: this is the answer\n" + CHATTER,
    "a remark at the start": NO_DRIVER + CHATTER,
    "a reward function's own time limit": "".join(
        f"step {n}\n" + traceback("TimeoutError: Operation timed out!", top="score") for n in (1, 2)
    ),
    "Megatron's planned exit": STEPS + "[exiting program at iteration 7]\n" + SIGTERM,
    "a helper process that crashed": "(Sandbox pid=5) Segmentation fault\n" + STEPS * 20,
    "a monitor that the script stops": STEPS + "job.sh: line 9: 41 Terminated    nvidia-smi -l\n",
    "a signal after the end": STEPS + ENDED + SIGTERM,
    "a server that is stopped": READY + ANSWERS + SIGTERM,
    "a request that is refused": (
        READY
        + raised_in("/vllm/entrypoints/chat.py", "create", "ValueError: too long")
        + 'INFO: 10.0.0.4:70 - "POST /v1 HTTP/1.1" 400 Bad Request\n'
    ),
    "a store that goes first at exit": STEPS + lost_store(0) + lost_store(2),
    "NCCL's complaint at exit": STEPS + ENDED + "NCCL communicator was aborted on rank 1\n",
    "launchers that lose each other after the end": (
        STEPS
        + ENDED
        + raised_in(
            "/torch/distributed/run.py", "<module>", "DistError: failed to recv, got 0 bytes"
        )
        + "srun: error: gpu1: task 1: Exited with exit code 1\n"
    ),
    "the resource tracker": raised_in(
        "/multiprocessing/resource_tracker.py", "main", "KeyError: 1"
    ),
    "a finaliser": raised_in("/multiprocessing/util.py", "_run_finalizers", "OSError: busy"),
    "an interrupted exit handler": (
        "Exception ignored in atexit callback: <f>\n" + raised_in("a.py", "f", "KeyboardInterrupt")
    ),
    "a warning that names a death": "/lib/tracker.py:12: UserWarning: process died unexpectedly\n",
    "a loss that recovers": losses(2.5, "nan", "nan", "nan", "nan", 2.4),
    "two steps that a loss scaler skips": losses(2.5, "nan", "nan"),
    "another loss that is NaN": "".join(f"step {n} loss 2.5 aux_loss: nan\n" for n in range(9)),
    "a norm that is NaN": "".join(f"step {n} loss 2.5 grad_norm: nan\n" for n in range(9)),
    "one step that every rank prints": "step 1 loss 2.5\n" + "step 2 loss nan\n" * 8,
}


@pytest.mark.parametrize("case", HEALTHY)
def test_what_a_job_outlived_is_no_error(case):
    assert verdict(HEALTHY[case]) is None


SET_UP = raised_in("/venv/bin/wandb", "<module>", "ModuleNotFoundError: No module named 'x'")
IMPORT = raised_in("/job/score.py", "<module>", "ModuleNotFoundError: No module named 'x'")


@pytest.mark.parametrize(
    ("out", "err", "cause"),
    [
        (STEPS, SET_UP, None),
        ("", SET_UP, "process.exception"),
        (STEPS, IMPORT + TIME_LIMIT, "process.terminated"),
        (STEPS, traceback("OSError: truncated", top="load"), None),
        (STEPS, traceback("OSError: truncated", top="main"), "process.exception"),
        (STEPS, traceback("OSError: truncated", top="load") + TIME_LIMIT, "process.terminated"),
        (STEPS, traceback(OOM, top="probe") + KEY_ERROR, "process.exception"),
        (STEPS + ENDED, "Training failed\n" + traceback(OOM, top="main"), "process.device-oom"),
        (STEPS + ENDED, IMPORT, "process.exception"),
        (STEPS + ENDED, KEY_ERROR, "process.exception"),
        (STEPS + ENDED, traceback("KeyError: 1", top="upload"), None),
        (STEPS + ENDED, "[W105 10:00:00.1 TCPStore.cpp:1] recvValue failed\n", None),
        (timed_steps(30), "2026-01-05 10:00:00 ERROR " + traceback(OOM, top="probe"), None),
        (timed_steps(0), "2026-01-05 10:30:00 ERROR " + OOM, "process.device-oom"),
    ],
)
def test_out_and_err_are_one_story(out, err, cause):
    root = report({"job.out": out or "hello\n", "job.err": err}).root_cause
    assert (root and root.cause) == cause


def test_an_earlier_launch_is_a_warning():
    root, earlier = report(START + traceback(OOM) + START + NAME_ERROR).findings
    assert (root.attempt, earlier.attempt) == (1, 0)
    assert (earlier.cause, earlier.severity) == ("process.device-oom", "warning")


def test_a_report_without_an_error_says_how_far_the_job_got():
    assert report(STEPS + ENDED).scope.endswith("; training ended")
    assert report(STEPS).scope.endswith("no word that training ended")


NAN = losses(2.5, 2.4, "nan", "nan", "nan")


@pytest.mark.parametrize(
    ("log", "causes"),
    [
        (NAN + ENDED, ["data.non-finite"]),
        (NAN + "{'train_runtime': 9.5, 'train_loss': 1.2, 'epoch': 1.0}\n", ["data.non-finite"]),
        (NAN + TIME_LIMIT, ["data.non-finite"]),
        (NAN + traceback(OOM), ["process.device-oom", "data.non-finite"]),
        (NAN.replace("nan", "inf").replace("loss ", "loss: "), ["data.non-finite"]),
        ("{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}\n" * 3, ["data.non-finite"]),
        (BARS.replace("it/s]", "it/s, loss=nan]"), ["data.non-finite"]),
    ],
)
def test_a_loss_that_stays_nan_is_an_error(log, causes):
    assert [finding.cause for finding in report(log).findings] == causes


@QUICK
@given(st.integers(0, 900), st.integers(3, 900), st.sampled_from([5000, 1 << 20]))
def test_the_first_nan_is_quoted(finite, lost, chunk_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "CHUNK_BYTES", chunk_bytes)
        root = report(losses(*[2.5] * finite, *["nan"] * lost)).root_cause
    assert root.evidence[0].line == finite + 1
    assert f"at step {finite + 1}," in root.summary


def test_a_second_independent_failure_is_its_own_finding():
    log = traceback(OOM, 3) + traceback("KeyError: 1", 5) + timeout(0)
    first, second = report(log).findings
    assert (first.ranks, first.certainty, first.fallout[0].ranks) == ((3,), "likely", (0,))
    assert (second.cause, second.severity, second.ranks) == ("process.exception", "error", (5,))


@pytest.mark.parametrize(
    "later",
    [
        traceback("FileNotFoundError: what rank 3 was to write", 5),
        timeout(5) + traceback("IndexError: from a buffer of garbage", 5),
    ],
)
def test_what_a_peer_can_cause_is_fallout(later):
    assert [f.ranks for f in report(traceback(OOM, 3) + later).findings] == [(3,)]


def test_a_rank_that_may_count_within_its_group_is_shown_as_such():
    root = report(timeout(3).replace("[rank3]:", "").splitlines()[0]).root_cause
    assert (root.ranks, root.summary) == ((), "rank 3 of a group timed out in ALLREDUCE")


def failing(ranks):
    error = "RuntimeError: No CUDA GPUs are available"
    return "".join(
        init(rank, 8) + traceback(error if rank in ranks else LOST, rank) for rank in range(8)
    )


def test_a_host_that_alone_fails_is_named():
    root = report(failing({4, 5})).root_cause
    assert (root.hosts, root.fix[0]) == (("gpu2",), "Resubmit without gpu2.")
    assert with_action(report(failing({4, 5}))).exclude == ("gpu2",)
    assert "the ranks on gpu2 have this, and none on the other 3 hosts" in root.context


@pytest.mark.parametrize("ranks", [{4}, {3, 4, 5}, set(range(8))])
def test_a_host_is_not_singled_out_for_what_others_share_or_one_rank_has(ranks):
    found = with_action(report(failing(ranks)))
    assert (found.root_cause.context, found.action) == ((), "fix")


@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file for each rank"])
def test_what_a_silent_rank_printed_last_is_quoted(apart):
    own = {rank: init(rank, 4) + f"[rank{rank}]: waiting\n" for rank in range(4)}
    own[2] += "[rank2]: opening shard 17\n"
    ends = {rank: "" if rank == 2 else timeout(rank) for rank in own}
    files = {f"rank{rank}.log": own[rank] + ends[rank] for rank in own}
    root = report(files if apart else "".join([*own.values(), *ends.values()])).root_cause
    assert (root.ranks, root.evidence[-1].text) == ((2,), "[rank2]: opening shard 17")


@pytest.mark.parametrize(("stop", "noted"), [("12:10", True), ("10:01", False), ("12:00", False)])
def test_a_long_silence_before_the_time_limit_is_pointed_out(stop, noted):
    """At 12:00, the scheduler's clock may as well be two hours ahead."""
    root = report(timed_steps(0) + TIME_LIMIT.replace("12:10:00", f"{stop}:06")).root_cause
    assert any("may have hung" in note for note in root.context) == noted


def test_advice_on_later_lines_of_a_message_is_kept():
    error = "RuntimeError: The mesh does not fit.\nPlease pass a mesh with two dimensions."
    for rank in (None, 1):
        root = report(traceback(error, rank) + "wandb: Please sync this run later.\n").root_cause
        assert root.fix[0].endswith("Please pass a mesh with two dimensions.")


@pytest.mark.parametrize(
    "sign", ["/venv/torch_npu/utils.py:1: UserWarning: x", "|CCL_WARN| did not find a launcher"]
)
@pytest.mark.parametrize("failure", [timeout(0), agent_failure(0, -6), traceback(LOST, 0), NAN])
def test_another_device_gets_none_of_cudas_advice(sign, failure):
    fixes = report(f"{sign}\n{failure}").root_cause.fix
    assert fixes and not any(word in " ".join(fixes) for word in ("NCCL", "CUDA", "nvidia", "Xid"))


def test_a_cuda_job_that_mentions_another_device_keeps_its_advice():
    assert "nvidia-smi" in " ".join(report(f"no torch_npu here\n{OOM}").root_cause.fix)


def test_thousands_of_ranks_are_all_accounted_for():
    aborted = "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    others = "".join(prefixed(f"{rank}: ", timeout(rank) + aborted) for rank in range(1, 1000))
    root = report(prefixed("0: ", traceback(OOM, 0)) + others).root_cause
    assert (root.ranks, root.fallout[0].ranks) == ((0,), tuple(range(1, 1000)))


EARLIER = [KEY_ERROR, traceback(OOM), "Killed\n", traceback(OOM, 1) + table(1, 1, 1), ENDED]


@QUICK
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(EARLIER)), max_size=4), st.booleans())
def test_only_the_last_launch_decides(earlier, fails):
    log = "".join(START + STEPS * trains + ending for trains, ending in earlier)
    root = report(log + START + STEPS + (NAME_ERROR if fails else ENDED)).root_cause
    assert "NameError" in root.summary if fails else root is None


@QUICK
@given(st.sampled_from([*(log for log, _ in FAILED.values()), *HEALTHY.values(), NAN]), st.data())
def test_chunk_boundaries_do_not_change_the_story(log, data):
    expected = verdict(log)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "CHUNK_BYTES", data.draw(st.integers(400, 2000)))
        assert verdict(log) == expected
