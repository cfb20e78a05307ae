"""One report from the analyses of a run's worlds."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.describe import distinct
from commsan.analysis.findings import at_most_warning
from commsan.analysis.overview import overview
from commsan.analysis.recordings.call_states import CallStates
from commsan.analysis.recordings.recorders import with_recorder
from commsan.analysis.recordings.worlds import RecordedWorld, former_ranks
from commsan.analysis.settings.review import review_settings
from commsan.analysis.verdict.observation import Observation, findings_of, first_error, observe
from commsan.knowledge.known_bugs.catalogue import advice_for
from commsan.model.config import JobConfig, Setting
from commsan.model.grades import SEVERITIES
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.report import Report
from commsan.model.timing import Timing


class AnalysedWorld(NamedTuple):
    recorded: RecordedWorld
    world: World
    observations: list[Observation]
    timing: Timing | None


def report_on(
    analysed: Sequence[AnalysedWorld], spanning: Sequence[Observation]
) -> tuple[list[Observation], Report]:
    """Return all observations, the latest attempt's first, and an overview of the failed world.

    `spanning` are about groups whose members belong to several worlds.
    """
    if not analysed:
        return [], Report(scope="no ranks")
    latest_first = sorted(analysed, key=lambda each: -each.recorded.attempt)
    widest = max(latest_first, key=lambda each: (each.recorded.attempt, each.recorded.size))
    recorded, world, _, timing = next(
        (e for e in latest_first if first_error(e.observations)), widest
    )
    first = recorded.ranks[min(recorded.ranks)]
    config = JobConfig(
        variables={name: Setting(value) for name, value in first.variables.items()},
        versions={name: Setting(value) for name, value in first.versions.items()},
        arguments=tuple(map(Setting, first.arguments)),
        nodes=len({summary.host for summary in recorded.ranks.values()}),
        complete=True,
    )
    once: dict[object, Observation] = {}
    for each in latest_first:
        for seen in each.observations:
            finding = seen.finding
            key = finding.summary, finding.sites[:1], seen.is_error and each.recorded.attempt
            named = _with_former_ranks(seen, each.recorded)
            once.setdefault(key, _with_pods_and_advice(named, each.recorded, config))
    # The job is running, so a setting that cannot work is evidently not fatal to it.
    reviewed = review_settings(config) if first.variables and not recorded.is_dry_run else ()
    settings = [observe(at_most_warning(finding)) for finding in reviewed]
    ordered = sorted(
        [*spanning, *once.values(), *settings], key=lambda e: SEVERITIES.index(e.finding.severity)
    )
    drawn = overview(world, findings_of(ordered), CallStates(recorded, world).of)
    report = with_recorder(drawn, recorded.ranks.values())
    return ordered, replace(
        report, versions=first.versions, settings=first.variables, timing=timing
    )


def _with_former_ranks(seen: Observation, recorded: RecordedWorld) -> Observation:
    former = former_ranks(recorded, seen.finding.ranks)
    if not former:
        return seen
    now = name_ranks(former, "was", "were")
    note = f"{now} {name_ranks(former.values())} before the world shrank"
    return seen.amended(context=(*seen.finding.context, note))


def _with_pods_and_advice(
    seen: Observation, recorded: RecordedWorld, config: JobConfig
) -> Observation:
    finding = seen.finding
    culprits = [recorded.ranks[rank] for rank in finding.ranks if rank in recorded.ranks]
    files = {site.file for site in finding.sites}
    files.update(frame.file for each in culprits[:4] for op in each.recent for frame in op.frames)
    return seen.amended(
        pods=distinct(summary.pod for summary in culprits if summary.pod),
        fix=(*advice_for(finding.cause, config, files), *finding.fix),
    )
