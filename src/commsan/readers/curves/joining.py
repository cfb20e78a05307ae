"""Joins the values in a run's event files and exports into curves, across restarts and ranks."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from commsan.model.curves import CLOCK, EPOCH, LOSS, Precision, Series
from commsan.model.errors import InputError
from commsan.model.finding import Gap
from commsan.model.words import counted, listed
from commsan.readers.curves.formats import Style
from commsan.readers.curves.scalars import Scalars, Tracked
from commsan.readers.curves.series import SeriesBuilder, finest

_TRAINING_FOLDER = re.compile(r"(?i)(^|[_ -])train(ing)?(_loss)?$")
_EVALUATION_FOLDER = re.compile(r"(?i)(^|[_ -])(val|valid|validation|eval|test)(_loss)?$")
# The Trainer's loss is a mean since the one before. It shows by what is logged beside it.
_BESIDE_TRAINER_LOSS = {
    "train/loss": {"train/epoch", "train/learning_rate"},
    "loss": {"epoch", "learning_rate"},
}


def tracked_series(tracked: Tracked, name: str, run: str | None, gaps: list[Gap]) -> list[Series]:
    """Return the curves, those with the surest names first. `name` is the path that was given.

    Raises `InputError` where the files hold several runs, and `run` does not choose one.
    """
    found = _of_one_run([each for each in tracked.found.values() if each.values], name, run)
    groups: dict[tuple[str, bool, bool], list[Scalars]] = defaultdict(list)
    for scalars in sorted(_without_evaluation(found), key=lambda each: each.meaning.order):
        # A job may log the same values to several trackers.
        groups[scalars.name, scalars.from_events, bool(scalars.run)].append(scalars)
    series = []
    for parts in groups.values():
        first, lanes = parts[0], _lanes(parts)
        doubts = list(_doubts(lanes, name))
        curve = replace(_joined(lanes, first.meaning.metric), may_mix_runs=bool(doubts))
        if first.meaning.metric == LOSS:
            gaps += doubts
            gaps += [_means_left_out(part) for part in parts if part.means and not part.bucketed]
            beside = _BESIDE_TRAINER_LOSS.get(first.name)
            curve = replace(curve, averaged=bool(beside and beside <= tracked.names.keys()))
            if all(part.has_times for part in parts):
                series.append(_joined(lanes[:1], CLOCK))
        series.append(curve)
    return series


def _of_one_run(found: list[Scalars], name: str, wanted: str | None) -> list[Scalars]:
    runs = list(dict.fromkeys(each.run for each in found if each.run))
    chosen = [run for run in runs if wanted is None or wanted in run]
    if len(chosen) == 1 or (not runs and wanted is None):
        return [each for each in found if each.run in chosen or wanted is None]
    path = name.removesuffix(f"#{wanted}")
    if not runs:
        raise InputError(f"{path} names no runs, so leave out #{wanted}")
    first_names = [run[0] for run in runs]
    names = first_names if len(set(first_names)) == len(runs) else [run[-1] for run in runs]
    fault = counted(len(chosen), "run") if chosen else "no run"
    fault += f" called {wanted}" if wanted else ""
    raise InputError(
        f"{path} holds {fault}. Choose one of {listed(names, 10)}, as in '{path}#{names[0]}'"
    )


def _without_evaluation(found: list[Scalars]) -> list[Scalars]:
    """Keras and `add_scalars` give training and evaluation one name, in folders side by side."""
    folders = {each.file: posixpath.split(posixpath.dirname(each.file)) for each in found}
    parents = {parent for parent, own in folders.values() if _TRAINING_FOLDER.search(own)}
    return [
        each
        for each in found
        if not (
            folders[each.file][0] in parents and _EVALUATION_FOLDER.search(folders[each.file][1])
        )
    ]


def _lanes(parts: list[Scalars]) -> list[list[Scalars]]:
    """Put the files of each writer one after another. Those that overlap in time are ranks'."""
    spans = {id(part): (min(part.times), max(part.times)) for part in parts}
    timed = all(part.has_times for part in parts)
    lanes: dict[int | None, list[list[Scalars]]] = defaultdict(list)
    # By time, since names such as runs/Jan31 and runs/Feb01 do not sort.
    for part in sorted(parts, key=lambda part: spans[id(part)]) if timed else parts:
        for lane in lanes[part.rank]:
            if not timed or spans[id(lane[-1])][1] <= spans[id(part)][0]:
                lane.append(part)
                break
        else:
            lanes[part.rank].append([part])
    return [lane for of_rank in lanes.values() for lane in of_rank]


def _in_order(part: Scalars) -> Sequence[int]:
    """Return the indices in the order of logging. An export's rows may be sorted by anything."""
    positions, order = part.positions, range(len(part.positions))
    falls = sum(later < earlier for earlier, later in pairwise(positions))
    if part.from_events or not falls:
        return order
    if len(set(positions)) == len(positions):
        return sorted(order, key=positions.__getitem__)
    if part.has_times:
        return sorted(order, key=lambda index: (part.times[index], positions[index]))
    return order[::-1] if 2 * falls > len(positions) else order


def _logged(lane: list[Scalars]) -> Iterator[tuple[Scalars, int, bool]]:
    """Yield each value's file and index, and whether the run was started again just before it."""
    last = -1
    for part in lane:
        order = _in_order(part)
        if part.bucketed:  # the last bucket of a shorter run covers fewer steps than the other's
            order = order[:-1] or order
        elif part.means:
            order = [index for index in order if index not in part.means]
        for index in order:
            position = part.positions[index]
            yield part, index, last >= 0 and (position < last or index == order[0])
            last = position


def _joined(lanes: list[list[Scalars]], metric: str) -> Series:
    first, built, precision = lanes[0][0], [], Precision()
    style = Style(first.name, agreed=False, unit=first.unit)
    for lane in lanes:
        builder = SeriesBuilder(metric, style)
        for part, index, restarted in _logged(lane):
            if restarted:
                builder.restart(afresh=True)
            epoch, step = divmod(part.positions[index], EPOCH)
            value = (part.times if metric == CLOCK else part.values)[index]
            builder.put(epoch, step, value, part.locations[index], part.rank)
        built.append(builder.finish())
    start = min(first.positions) % EPOCH
    parts = [part for lane in lanes for part in lane]
    for part in parts:
        precision = finest(precision, part.precision)
    if metric == CLOCK:
        whole_seconds = not first.from_events and all(time.is_integer() for time in first.times)
        precision = Precision(0 if whole_seconds else 3, 17)
    return replace(
        built[0],
        tracks=tuple(track for each in built for track in each.tracks),
        precision=precision,
        # To start again from the first step is not to resume.
        resumed_at=tuple(step for step in built[0].resumed_at if step > start),
        from_tracker=True,
        float32=any(part.is_float32 for part in parts),
        counts_calls=any(part.counts_calls for part in parts),
        bucketed=any(part.bucketed for part in parts),
    )


def _means_left_out(part: Scalars) -> Gap:
    summary = f"has {counted(len(part.means), 'value')} that W&B averaged, left out here"
    return Gap(file=part.file, summary=summary)


def _doubts(lanes: list[list[Scalars]], name: str) -> Iterator[Gap]:
    """Say where a path may hold several runs, as they must never be merged silently."""
    remedy = "If they are different runs, name one run's own folder or file."
    unranked = [lane for lane in lanes if lane[0].rank is None]
    if len({posixpath.dirname(lane[0].file) for lane in unranked}) > 1:
        summary = f"holds {len(unranked)} files written at one time, which were taken for ranks'"
        yield Gap(file=name, summary=summary, remedy=remedy)
    start = min(lanes[0][0].positions)
    again = [p.file for p, index, new in _logged(lanes[0]) if new and p.positions[index] <= start]
    if again:
        where = "" if again[-1] == name else f", in {again[-1]}"
        summary = f"starts {len(again) + 1} times from its first step, and the last counts{where}"
        yield Gap(file=name, summary=summary, remedy=remedy)
