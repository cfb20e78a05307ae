"""The lines in which frameworks print their loss. Each pattern ignores what comes before it."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from commsan.model.curves import GRAD_NORM, LOSS, Unit


class Style(NamedTuple):
    """A kind of line that shows a metric, and how its framework logs."""

    name: str
    agreed: bool = True  # every rank that prints the line prints the same value
    averaged: bool = False
    unit: Unit = "step"
    per_epoch: bool = False
    most_digits: int = 400  # that mean anything, where a number is padded with zeros


class Metrics(NamedTuple):
    """One line's metrics, as they were printed."""

    style: Style
    step: int | None
    numbers: dict[str, str]
    epoch: str | None = None
    epoch_length: int | None = None


MEGATRON = Style("Megatron", averaged=True)
TORCHTITAN = Style("torchtitan")
TRANSFORMERS = Style("transformers", averaged=True)
LIGHTNING = Style("Lightning", per_epoch=True, most_digits=3)
NEMO = Style("NeMo")
DEEPSPEED = Style("DeepSpeed")

_NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,9}(?=\.)|\d{1,40})(?:\.\d{0,40})?|\.\d{1,40})"
    r"(?:e[-+]?\d{1,3})?(?![\d%]|\.\d)|[-+]?(?:nan|inf(?:inity)?)(?![a-z])"
)
_COUNT = r"\d{1,3}(?:,\d{3}){1,3}(?!\d)|\d{1,12}(?!\d)"
_IS = r"""["']?\s{0,9}(?:[:=#]|is\b)?\s{0,20}["'\[(]?\s{0,9}"""
_VALUE = rf"{_IS}(?:(?:tensor|np\.float\d\d)\(\[?)?(?P<value>{_NUMBER})"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)


_LOSS = _pattern(
    r"(?<![\w/.-])(?P<name>(?:(?:reduced_)?train(?:ing)?|lm|total|avg|average|mean|step|global_avg)"
    rf"[_ /]loss(?:_step)?|loss(?:/train)?){_VALUE}"
)
# The word before a bare "loss" can make it another loss.
_OTHER_LOSS = _pattern(r"\b(?:aux\w*|z|kl|mtp_\d+|router|balanc\w+|best|min|max|reg|moe|scaled) $")
_GRAD_NORM = _pattern(rf"(?<![\w.-])(?:(?:global_|total_)?grad(?:ient)?[_ -]?norm|gnorm){_VALUE}")
_STEP = _pattern(
    r"(?<![a-z_])(?P<name>(?:global|train)[_ ]?step|steps?|iter(?:ation|_num)?|num_updates|update"
    rf"|batch(?:_idx)?){_IS}(?P<step>{_COUNT})(?!\.\d|\s?m?s\b)(?:\s*/\s*(?P<of>\d{{1,12}}))?"
)
_EPOCH = _pattern(rf"(?<![a-z_])epoch{_IS}(\d{{1,6}})(?!\d)")
_EPOCH_AND_STEP = _pattern(r"epoch:? \[(\d{1,6})\]\s*\[\s*(?P<step>\d{1,12})/(?P<of>\d{1,12})\]")
_EVALUATION = _pattern(
    r"(?<![\w/.-])(?:val|valid|validat\w+|eval|evaluat\w+|test|testing)\b(?!\.\w)"
)

_MEGATRON = re.compile(r"iteration +(\d{1,12})/ *\d+ \| ")
_MEGATRON_NAN = re.compile(r"number of nan iterations: +[1-9]")
_NEMO_STEP = re.compile(r"\| global_step: (\d{1,12})")
_TORCHTITAN = re.compile(r"(?<!validate )step: +(\d{1,12})  loss: .* memory: ")
_DEEPSPEED = re.compile(r"steps: (\d{1,12}) loss: .* iter time \(s\)")
_TRANSFORMERS = re.compile(r"\{'loss': .*'epoch': '?(\d{1,9}(?:\.\d{1,20})?(?:e-\d\d)?)[',}]")
_LIGHTNING = re.compile(
    r"Epoch (\d{1,6})(?::[^\[]{0,400}?\| *(\d{1,12})/(\d{1,12}|\?) \[|: +(?:: )?(\d{1,12})it \["
    r"|/-?\d+ +[━╸╺ -]* (\d{1,12})/(\d{1,12}|--) )"
)


def entries(line: str) -> Iterable[Metrics]:
    """Return what a line without colours or carriage returns says of the training loss."""
    entry = framework_entry(line)
    return [entry] if entry else _plain(line)


def framework_entry(line: str) -> Metrics | None:
    if match := _MEGATRON.search(line):
        numbers = numbers_in(line, match.end())
        # Megatron leaves out a loss that is not above zero, and so one that is NaN.
        if LOSS not in numbers and _MEGATRON_NAN.search(line):
            numbers[LOSS] = "nan"
        if step := _NEMO_STEP.search(line):  # its iteration starts again with each job
            return Metrics(NEMO, int(step[1]), numbers)
        return Metrics(MEGATRON, int(match[1]), numbers)
    if match := _TORCHTITAN.search(line):
        numbers = numbers_in(line, match.start())
        if re.match(r"-\d", numbers.get(LOSS, "")):  # a pipeline stage other than the last
            del numbers[LOSS]
        return Metrics(TORCHTITAN, int(match[1]), numbers)
    if match := _DEEPSPEED.search(line):
        return Metrics(DEEPSPEED, int(match[1]), numbers_in(line, match.start()))
    if match := _TRANSFORMERS.search(line):
        step = _STEP.search(line, match.start())
        number = _count(step["step"]) if step else None
        return Metrics(TRANSFORMERS, number, numbers_in(line, match.start()), match[1])
    if match := _LIGHTNING.search(line):
        done, total = int(match[2] or match[4] or match[5]), match[3] or match[6] or ""
        # An empty bar still shows the last epoch's loss.
        numbers = numbers_in(line, match.end()) if done else {}
        return Metrics(LIGHTNING, done, numbers, match[1], int(total) if total.isdigit() else None)
    return None


def epoch_of(line: str) -> str | None:
    match = _EPOCH.search(line)
    return match[1] if match else None


def _plain(line: str) -> Iterator[Metrics]:
    steps = [*_EPOCH_AND_STEP.finditer(line)] or [*_STEP.finditer(line)]
    epoch = epoch_of(line)
    if not steps:
        if epoch and (numbers := numbers_in(line)):
            yield Metrics(Style("epoch", agreed=False, unit="epoch"), int(epoch), numbers)
        return
    first = min(steps, key=_vagueness)
    # Two ranks' lines can run together.
    alike = [step for step in steps if _name(step) == _name(first)]
    starts = [0, *(step.start() for step in alike[1:]), len(line)]
    for step, start, end in zip(alike, starts, starts[1:], strict=False):
        part = line[start:end]
        loss = _training_loss(part)
        if numbers := numbers_in(part):
            # One script may print a running loss and a measured one, in lines worded apart.
            name = f"{_name(step)} {loss['name'].lower() if loss else GRAD_NORM}"
            length = int(step["of"]) if step["of"] else None
            yield Metrics(Style(name, agreed=False), _count(step["step"]), numbers, epoch, length)


def _name(step: re.Match[str]) -> str:
    return step.groupdict().get("name", "batch").lower()


def _vagueness(step: re.Match[str]) -> int:
    name = _name(step)
    return 0 if name.startswith("global") else 2 if name.startswith("batch") else 1


def _count(text: str) -> int:
    return int(text.replace(",", ""))


def numbers_in(line: str, start: int = 0) -> dict[str, str]:
    norm = _GRAD_NORM.search(line, _shortly_before("norm", line, start))
    found = {LOSS: _training_loss(line, start), GRAD_NORM: norm}
    return {metric: match["value"] for metric, match in found.items() if match}


def _training_loss(line: str, start: int = 0) -> re.Match[str] | None:
    for match in _LOSS.finditer(line, _shortly_before("loss", line, start)):
        name, at = match["name"].lower(), match.start()
        if "train" in name or name == "lm loss":
            return match
        if not (_EVALUATION.search(line, start, at) or _OTHER_LOSS.search(line, at - 20, at)):
            return match
    return None


def _shortly_before(word: str, line: str, start: int) -> int:
    """Return where to search from, as these patterns are slow to scan with."""
    found = line.lower().find(word, start) if line.isascii() else start
    return len(line) if found < 0 else max(start, found - 24)
