"""Real torchtitan jobs with each kind of slowness, for the tests and the benchmark."""

import contextlib
import re
from typing import NamedTuple

from jobs import ROOT, framework_python, torchrun
from netns import Cluster
from supervised import Stage

SCRIPT = ROOT / "tests" / "run" / "frameworks" / "jobs" / "titan_slow.py"
LAYOUTS = {"fsdp": [], "pipeline": ["--parallelism.pipeline_parallel_degree=2"]}


class Case(NamedTuple):
    layout: str
    size: int
    slow: str  # the script's SLOW
    kind: str
    ranks: list[int]
    mark: str = ""  # the comment on its line
    cured: str = ""  # SLOW without the cause
    hosts: int = 1


CASES = {
    "fsdp-rank": Case("fsdp", 2, "rank", "rank", [1], "rank"),
    "fsdp-host": Case("fsdp", 4, "host", "host", [2, 3], "rank", hosts=2),
    "fsdp-uneven": Case("fsdp", 2, "uneven", "uneven", [], "uneven", cured="even"),
    "fsdp-checkpoint": Case("fsdp", 2, "pause", "pause", [0], "pause"),
    "fsdp-collector": Case("fsdp", 2, "collector", "pause", [], "collector"),
    "fsdp-link": Case("fsdp", 2, "link", "link", [0, 1], hosts=2),
    "fsdp-slowed": Case("fsdp", 2, "slowed", "slowed", [1], "rank"),
    "pipeline-rank": Case("pipeline", 4, "rank", "rank", [1], "rank"),
    "pipeline-stage": Case("pipeline", 2, "stage", "stage", [1], "stage"),
    "pipeline-uneven": Case("pipeline", 4, "uneven", "uneven", [], "uneven", cured="even"),
    "pipeline-checkpoint": Case("pipeline", 2, "pause", "pause", [0], "pause"),
    "pipeline-link": Case("pipeline", 2, "link", "link", [0, 1], hosts=2),
    "pipeline-slowed": Case("pipeline", 2, "slowed", "slowed", [1], "rank"),
}


def run_case(case, slow, folder, env=None):
    """Return the first host's outcome, and the mean time of a step as the job measured it."""
    python, env = framework_python("torchtitan"), {"SLOW": slow, **(env or {})}
    arguments = [*LAYOUTS[case.layout], "--training.steps=30"]
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(case.hosts)) if case.hosts > 1 else None
        stage = stack.enter_context(Stage(folder))
        if cluster is None:
            nodes = [stage.start(torchrun(case.size, SCRIPT, *arguments, python=python), env=env)]
        else:
            if slow == "link":
                cluster.slow(*cluster.hosts, 300 if case.layout == "fsdp" else 1)
            launcher = [python, "-m", "torch.distributed.run", "--master-addr=node0"]
            launcher += [f"--nnodes={case.hosts}", f"--nproc-per-node={case.size // case.hosts}"]
            nodes = [
                stage.start([*launcher, f"--node-rank={n}", SCRIPT, *arguments], host=host, env=env)
                for n, host in enumerate(cluster.hosts)
            ]
        outcome, *_ = [node.finish() for node in nodes]
    assert outcome.status == 0, outcome.stderr
    return outcome, float(re.search(r"seconds in a step: (\S+)", outcome.stdout)[1])
