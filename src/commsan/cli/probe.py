"""`commsan probe`"""

import click

from commsan.api.probe import ROUNDS, TIMEOUT_S, probe
from commsan.cli.output import Output, takes_output
from commsan.model.probe import Backend


@click.command("probe")
@click.option(
    "--backend",
    type=click.Choice(["nccl", "gloo"]),
    help="By default nccl where there are GPUs, and gloo otherwise.",
)
@click.option(
    "--timeout",
    type=float,
    default=TIMEOUT_S,
    show_default=True,
    metavar="SECONDS",
    help="The deadline of the rendezvous, and of each test.",
)
@click.option(
    "--rounds",
    type=int,
    default=ROUNDS,
    show_default=True,
    metavar="N",
    help="Test each node with at most this many others.",
)
@takes_output
def command(output: Output, backend: Backend | None, timeout: float, rounds: int) -> None:
    """Test the fabric and the devices, under the job's launcher.

    Start it as you start the job, with the same variables. Rank 0 prints the report.

    \b
    Examples:
      torchrun --nproc-per-node 8 --no-python commsan probe
      srun --ntasks-per-node 8 commsan probe
      commsan probe    # this host's first GPU and CUDA IPC
    """
    report = probe(backend=backend, timeout=timeout, rounds=rounds, config=output.config)
    if report is not None:
        output.finish(report)
