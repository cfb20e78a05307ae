"""What the report says of a dry run that was not isolated."""

from collections.abc import Collection

from commsan.model.finding import Gap
from commsan.supervisor.sandbox.plan import FILES, NETWORK, harms

_TRACES = {FILES: "any checkpoint that it wrote", NETWORK: "any run that it sent to a tracker"}


def isolation_gaps(missing: Collection[str]) -> tuple[Gap, ...]:
    if not missing:
        return ()
    summary = f"the dry run was not isolated: nothing kept the job from {harms(missing)}"
    traces = " and ".join(_TRACES[each] for each in missing)
    return (Gap(summary=summary, remedy=f"Its numbers are made up, so delete {traces}."),)
