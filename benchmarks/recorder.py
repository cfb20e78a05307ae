"""What recording costs a call: all_reduce on the fake backend, bare and under `commsan run`.

    python benchmarks/recorder.py [--recorder native|python]

The two processes take turns at short bursts, so that both meet the same noise.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BACK_TO_BACK, BURST, TURNS, DEPTH = 30_000, 500, 60, 46


def job():
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # Real backends inherit Work.wait, which the recorder wraps. The fake one has its own.
    del torch._C._distributed_c10d.FakeWork.wait
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    tensor, model = torch.ones(16), torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters()).step()

    def blocking(calls, tensor=tensor):
        for _ in range(calls):
            dist.all_reduce(tensor)

    def waited(calls):
        for _ in range(calls):
            dist.all_reduce(tensor, async_op=True).wait()

    def deep(calls, frames=DEPTH):
        return deep(calls, frames - 1) if frames else blocking(calls)

    def dropped(calls):
        for _ in range(calls):
            dist.all_reduce(tensor, async_op=True)

    def gradient(calls):
        blocking(calls, model.weight.grad)

    kinds = {each.__name__: each for each in (blocking, waited, deep, dropped, gradient)}
    for line in sys.stdin:
        kind, calls = line.split()
        began = time.thread_time()
        kinds[kind](int(calls))
        print((time.thread_time() - began) / int(calls) * 1e6, flush=True)
    dist.destroy_process_group()


KINDS = {
    "blocking": "blocking",
    "waited": "asynchronous, with its wait",
    "deep": f"blocking, {DEPTH} frames deep",
    "dropped": "asynchronous, handle dropped",
    "gradient": "blocking, of a gradient that is named",
}


def start(prefix):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([*prefix, sys.executable, __file__, "--job"], text=True, **pipes)


def microseconds(process, kind, calls):
    print(kind, calls, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recorder", choices=["native", "python"], default="native")
    flags = ["--recorder", parser.parse_args().recorder]
    with tempfile.TemporaryDirectory() as out:
        pair = (
            start([]),
            start([sys.executable, "-m", "commsan", "run", "--out", out, *flags, "--"]),
        )
        for process in pair:
            microseconds(process, "blocking", BACK_TO_BACK)
        for kind, name in KINDS.items():
            turns = [[microseconds(each, kind, BURST) for each in pair] for _ in range(TURNS)]
            bare, recorded = map(statistics.median, zip(*turns, strict=True))
            ratio = statistics.median(b / a for a, b in turns)
            print(f"{name}: bare {bare:.1f} us, recorded {recorded:.1f} us, {ratio:.2f} times")
        for process in pair:
            process.communicate()
        report = json.loads(Path(out, "report.json").read_text())
    made = BACK_TO_BACK + len(KINDS) * TURNS * BURST
    lost = any("unchecked" in gap["summary"] for gap in report["gaps"])
    print(f"recorder: {report['recorder']}")
    print(f"{report['groups'][0]['ops']:,} of {made:,} calls counted; records lost: {lost}")


if __name__ == "__main__":
    job() if sys.argv[1:] == ["--job"] else main()
