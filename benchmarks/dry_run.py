"""What a dry run of a large job costs, beside the same dry run on one node of eight ranks.

    python benchmarks/dry_run.py ddp      # 2 steps of DDP on 256 ranks
    python benchmarks/dry_run.py llama    # a step of torchtitan's Llama 3 8B on 64 ranks

Llama's sequences are 8,192 long, and its ranks are TP 4 x PP 8 x FSDP 2; on one node there is no
pipeline. It needs `make frameworks`. All of commsan's and the job's processes are counted.
Each size runs twice, since its processes are stopped for each look at their memory.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from cost import Cost, measure, pss_while_stopped

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
import titan_files
from jobs import COMMSAN, ENVIRONMENT, framework_python, torchrun

PER_NODE, PAUSE_S = 8, 0.25


class Size(NamedTuple):
    nodes: int
    steps: int
    target: str


SIZES = {"ddp": Size(32, 2, "60 s and 6,000 MB"), "llama": Size(8, 1, "900 s of CPU and 8,000 MB")}


def command_of(job: str, nodes: int, folder: Path) -> list[str]:
    options = ["--nnodes", str(nodes)]
    if job == "ddp":
        return torchrun(
            PER_NODE, Path(__file__).absolute().with_stem("dry_run_ddp"), options=options
        )
    titan_files.write_files(folder, "8B", 8192)
    layout = [
        "--parallelism.tensor_parallel_degree=4",
        f"--parallelism.pipeline_parallel_degree={nodes}",
        f"--training.local_batch_size={nodes}",  # a microbatch for each rank of the pipeline
        f"--training.steps={SIZES[job].steps}",
    ]
    python = framework_python("torchtitan")
    return torchrun(PER_NODE, *titan_files.ENTRY_POINT, *layout, python=python, options=options)


def run_once(job: str, nodes: int, is_watched: bool) -> tuple[Cost, int]:
    """Return its cost and its calls. With --steps, ranks would be killed and their time lost."""
    with tempfile.TemporaryDirectory() as work:
        folder, output = Path(work), Path(work, "output")
        command = [*COMMSAN, "dry-run", "--out", "out", "--", *command_of(job, nodes, folder)]
        look = pss_while_stopped if is_watched else lambda process: 0
        cost = measure(
            command, output, look, PAUSE_S, cwd=folder, env={**os.environ, **ENVIRONMENT}
        )
        report = json.loads((folder / "out" / "report.json").read_text())
        covered = report["dry_run"]
        is_whole = (covered["ranks"], covered["steps"]) == (nodes * PER_NODE, SIZES[job].steps)
        if report["findings"] or report["gaps"] or not is_whole:
            sys.exit(f"the dry run was not clean and complete:\n{output.read_text()[-6000:]}")
    return cost, covered["calls"]


def run(job: str, nodes: int) -> Cost:
    timed, calls = run_once(job, nodes, is_watched=False)
    watched, _ = run_once(job, nodes, is_watched=True)
    cost = timed._replace(megabytes=watched.megabytes)
    print(f"{job} on {nodes * PER_NODE:4} ranks {calls:7,} calls {cost}", flush=True)
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=SIZES)
    parser.add_argument("--nodes", type=int, help="of the large run")
    args = parser.parse_args()
    size = SIZES[args.job]
    nodes = args.nodes or size.nodes
    small, large = run(args.job, 1), run(args.job, nodes)
    print(
        f"{nodes} times the ranks take {large.cpu_s / small.cpu_s:.1f} times the CPU time and "
        f"{large.megabytes / small.megabytes:.1f} times the memory; "
        f"the target for {size.nodes * PER_NODE} ranks is {size.target}"
    )


if __name__ == "__main__":
    main()
