"""Reads a run's loss and gradient-norm curves, its speed and its settings."""

import re
from functools import cache

from commsan.model.config import JobConfig, Setting
from commsan.model.curves import FILE, LOSS, TIMINGS, TrainingRun
from commsan.model.finding import Gap, Site
from commsan.model.logs import Timestamp
from commsan.readers.curves import arguments, formats
from commsan.readers.curves.events import is_event_file, read_events
from commsan.readers.curves.exports import ExportReader
from commsan.readers.curves.formats import Metrics, Style
from commsan.readers.curves.joining import tracked_series
from commsan.readers.curves.lines import LineFinder
from commsan.readers.curves.scalars import Tracked
from commsan.readers.curves.series import SeriesBuilder, precision_of
from commsan.readers.curves.tables import table_rows
from commsan.readers.curves.timing import Timings
from commsan.readers.curves.trainer import TrainerLog, is_trainer_state, state_entries
from commsan.readers.logs import facts
from commsan.readers.logs.attempts import origin_of_path
from commsan.readers.logs.prefixes import LogLine, Prefixes
from commsan.readers.source import Source, Unreadable

MAX_STYLES = 64

_METRIC_CUES = ("loss", "norm", "nan iterations")
_RESUMED = re.compile(
    r"(?:Training starts at step|successfully loaded checkpoint .*at iteration"
    r"|(?:Continuing|Resuming) training from .*global step) (\d{1,12})"
)
_RESUME_CUES = ("starts at step", "loaded checkpoint", "ing training from")
_RANK = re.compile(r"(?i)\brank[ =:]{0,2}(\d{1,7})\b")
_SETUP_CUES = tuple(cue for cue in facts.CUES if "Init" not in cue)
_NOT_FLAGS = ("None", "False", "[]", "")
_SWITCHED_OFF_BY = {"overlap_p2p_comm": "--no-overlap-p2p-communication"}


@cache
def _finder() -> LineFinder:
    return LineFinder((*_METRIC_CUES, "epoch", *_RESUME_CUES, *arguments.CUES, *_SETUP_CUES))


class CurveReader:
    """Files are taken in order, so that a later job's log carries on from an earlier one's."""

    def __init__(self, name: str, run: str | None = None, loss: str | None = None) -> None:
        """`run` chooses among the runs of an export, and `loss` is the loss's name there."""
        self._name, self._run = name, run
        self._tracked = Tracked(loss)
        self._timings = Timings()
        self._files: list[str] = []
        self._builders: dict[tuple[str, Style], SeriesBuilder] = {}
        self._arguments = arguments.Arguments()
        self._setup = facts.Setup(name)
        self._trainer = TrainerLog()
        self._bar_lines = 0  # how many more lines may hold the bar that follows a Trainer's loss
        self._epoch = "0"
        self._resumed_from: int | None = None

    def accepts(self, source: Source) -> bool:
        return True

    def read(self, source: Source) -> None:
        file = len(self._files) * FILE
        self._files.append(source.name)
        self._setup.file, self._epoch = source.name, "0"
        if is_event_file(source):
            read_events(source, file, self._tracked)
        elif is_trainer_state(source):
            for stated in state_entries(source):
                self._add(stated, file, None)
        elif rows := table_rows(source, self._tracked.loss):
            ExportReader(source.name, file, self._tracked).read(rows)
        else:
            self._read_log(source, file)

    def _read_log(self, source: Source, file: int) -> None:
        prefixes = Prefixes(origin_of_path(source.name))
        for number, text, ended in _finder().lines(source, self._wants_next):
            # Who printed a framework's line does not matter, and finding out is half the work.
            entry = formats.framework_entry(text)
            if entry and entry.numbers and ended and not self._bar_lines:
                self._add(entry, file + number, None, text)
                continue
            for line in prefixes.split(number, text):
                self._read_line(line, file + number, ended)

    def finish(self, gaps: list[Gap]) -> TrainingRun:
        series = [builder.finish() for builder in self._builders.values()]
        try:
            series += self._trainer.finish(self._arguments.named, self._resumed_from)
        except Unreadable as fault:
            remedy = "Give the trainer_state.json of its last checkpoint instead."
            gaps.append(Gap(file=self._name, summary=str(fault), remedy=remedy))
        tracked = tracked_series(self._tracked, self._name, self._run, gaps)
        if self._tracked.loss and any(one.metric == LOSS for one in tracked):
            series = [one for one in series if one.metric != LOSS]
        series = [one for one in (*series, *self._timings.finish(), *tracked) if one.tracks]
        return TrainingRun(
            name=self._name,
            files=tuple(self._files),
            series=tuple(one for one in series if one.metric not in TIMINGS),
            timings=tuple(one for one in series if one.metric in TIMINGS),
            tracked_names=tuple(self._tracked.names),
            arguments=self._arguments.named,
            config=JobConfig(
                variables=self._facts("variable"),
                versions=self._facts("version"),
                arguments=self._command_line(),
            ),
        )

    def _wants_next(self) -> bool:
        return self._bar_lines > 0 or self._arguments.in_block

    def _read_line(self, line: LogLine, location: int, ended: bool) -> None:
        text = line.text
        if self._bar_lines:
            self._bar_lines = 0 if self._trainer.take_bar(text) else self._bar_lines - 1
        found = [entry for entry in formats.entries(text) if entry.numbers]
        for entry in found:
            if ended:
                self._add(entry, location, _rank_of(line), text, line.timestamp)
            else:
                self._add(self._without_cut(entry, text), location, _rank_of(line))
        if found:
            return
        if resumed := _RESUMED.search(text):
            if not self._builders and self._resumed_from is None:
                self._resumed_from = int(resumed[1])
            for builder in self._builders.values():
                builder.restart()
            self._timings.restart()
        elif line.body.lstrip("=-*#[ ")[:5].lower() == "epoch":
            self._epoch = formats.epoch_of(line.body) or self._epoch
        self._arguments.read(line.body, self._files[-1], line.number)
        if cues := {cue for cue in _SETUP_CUES if cue in text}:
            self._setup.read(line, cues)

    def _add(
        self,
        entry: Metrics,
        location: int,
        rank: int | None,
        text: str = "",
        stamp: Timestamp | None = None,
    ) -> None:
        if entry.step is None:
            if LOSS in entry.numbers and self._trainer.add(entry, location):
                self._bar_lines = 2
            return
        epoch = int(float(entry.epoch or self._epoch))
        if entry.style.agreed and not entry.style.per_epoch:
            epoch = 0
        self._timings.add(entry, epoch, text, stamp, location)
        for metric, number in entry.numbers.items():
            builder = self._builders.get((metric, entry.style))
            if builder is None:
                if len(self._builders) == MAX_STYLES:
                    continue
                builder = self._builders[metric, entry.style] = SeriesBuilder(metric, entry.style)
            builder.epoch_length = entry.epoch_length or builder.epoch_length
            builder.add(epoch, entry.step, number, location, rank)

    def _without_cut(self, entry: Metrics, text: str) -> Metrics:
        """A killed job's last line may end in the middle of a number."""

        def is_cut(metric: str, number: str) -> bool:
            builder = self._builders.get((metric, entry.style))
            if not (builder and text.endswith(number)) or number[-1].isalpha():
                return False
            own, usual = precision_of(number), builder.precision
            return own.decimals < usual.decimals and own.digits < usual.digits

        return entry._replace(numbers={m: n for m, n in entry.numbers.items() if not is_cut(m, n)})

    def _facts(self, kind: str) -> dict[str, Setting]:
        return {
            fact.name: Setting(fact.value, Site(file=fact.file, line=fact.line))
            for fact in self._setup.facts.values()
            if fact.kind == kind and not arguments.is_secret(fact.name, fact.value)
        }

    def _command_line(self) -> tuple[Setting, ...]:
        """Return the words that would give the printed arguments."""
        words = []
        for name, setting in self._arguments.named.items():
            if setting.value not in _NOT_FLAGS:
                words.append(Setting("--" + name.replace("_", "-"), setting.site))
                words += [setting] if setting.value != "True" else []
            elif setting.value == "False" and name in _SWITCHED_OFF_BY:
                words.append(Setting(_SWITCHED_OFF_BY[name], setting.site))
        return tuple(words)


def _rank_of(line: LogLine) -> int | None:
    """Return the global rank where the line says it, and otherwise nothing: a local one repeats."""
    if line.origin.rank is not None:
        return line.origin.rank
    found = _RANK.search(line.body) if "ank" in line.body else None
    return int(found[1]) if found else None
