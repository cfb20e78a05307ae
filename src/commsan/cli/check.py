"""`commsan check`."""

import click

from commsan.cli.output import prints_report
from commsan.model.report import Report


@click.command("check")
@click.argument("files", nargs=-1, type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--assume",
    multiple=True,
    metavar="PACKAGE==VERSION",
    help="A version that the job will use: torch, nccl, megatron-core, torchtitan, vllm or ngc.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="CAUSE|VARIABLE",
    help="Lower these findings to notes. For one line, write '# commsan: ignore' on it.",
)
@click.option(
    "--skip-unrelated",
    is_flag=True,
    help="Pass over named files that are no part of a job, as is done in a folder.",
)
@prints_report
def command(
    files: tuple[str, ...], assume: tuple[str, ...], ignore: tuple[str, ...], skip_unrelated: bool
) -> Report:
    """Lint job scripts, or this environment, before launch.

    Reads shell and sbatch scripts, Dockerfiles, Kubernetes and compose YAML, .env files,
    nccl.conf, the configs of DeepSpeed, accelerate and torchtitan, and folders of these. It never
    runs them. With no file, checks this environment and host.

    \b
    Examples:
      commsan check train.sbatch --assume torch==2.9.0
      commsan check jobs/
      srun commsan check
    """
    from commsan.api.check import check

    versions = {}
    for pin in assume:
        package, separator, version = pin.partition("==")
        if not (package and separator):
            raise click.BadParameter(f"write {pin!r} as in torch==2.9.0", param_hint="--assume")
        versions[package] = version.strip()
    return check(files, assume=versions, ignore=ignore, skip_unrelated=skip_unrelated)
