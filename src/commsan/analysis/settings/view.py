"""A job's settings, indexed for the questions that reviews ask."""

import re
from collections.abc import Sequence

from commsan.knowledge.versions import versions_of
from commsan.model.config import Setting
from commsan.model.launch import (
    HOLES,
    JobSpec,
    Written,
    is_tentative,
    lines_of,
    number_in,
    shape_of,
)
from commsan.model.torchrun import TorchrunCommand, parse_torchrun

_OPTION = re.compile(r"(?s)(--?|\+*(?=[\w.]+=))([A-Za-z][\w.-]*)(?:=(.*))?")

_OTHER_LAUNCHERS = ("accelerate", "deepspeed")
_IN_TORCHRUN_TERMS = {
    "num-machines": "nnodes",
    "num-nodes": "nnodes",
    "machine-rank": "node-rank",
    "node-rank": "node-rank",
    "main-process-ip": "master-addr",
    "master-addr": "master-addr",
    "rdzv-backend": "rdzv-backend",
}

Options = dict[str, Setting]


class JobView:
    """One launch, with its variables, versions and options looked up by name."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job
        self.facts = job.facts
        self.variables = dict(job.config.variables)
        supplied = self.variables.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")
        if "TORCHELASTIC_RUN_ID" in self.variables and supplied and supplied.value == "1":
            del self.variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"]  # torchrun's, not the user's
        self.versions = versions_of(job.config)
        words = job.config.arguments
        self.names = [(shape_of(word).rpartition("/")[2], word) for word in words]
        self.options = _options(words)
        torchrun = parse_torchrun([shape_of(word) for word in words])
        self.torchrun = words[torchrun.start] if torchrun else None
        # The launcher's own options, under torchrun's names.
        self.launcher = self._torchrun_options(torchrun) if torchrun else self._other_options()

    def _torchrun_options(self, command: TorchrunCommand) -> Options:
        inherited = {
            name.removeprefix("PET_").lower().replace("_", "-"): setting
            for name, setting in self.variables.items()
            if name.startswith("PET_")
        }
        words = self.job.config.arguments
        return inherited | {
            option.name: _written(option.value, words[option.words]) for option in command.options
        }

    def _other_options(self) -> Options:
        """Return the options of accelerate or deepspeed, which end at the script or module."""
        own: list[Setting] | None = None
        previous = ""
        for name, word in self.names:
            is_module = previous in ("-m", "--module") and not name.startswith("-")
            if name.endswith(".py") or (is_module and own):
                break
            if own is not None:
                own.append(word)
            elif name in _OTHER_LAUNCHERS:
                own = []
            previous = name
        options = _options(own or ())
        return {_IN_TORCHRUN_TERMS[k]: v for k, v in options.items() if k in _IN_TORCHRUN_TERMS}

    @property
    def nodes(self) -> int | None:
        if self.job.config.nodes is not None:
            return self.job.config.nodes
        asked = self.launcher.get("nnodes")
        for setting in (asked, self.facts.get("allocated-nodes")):
            if setting and not is_tentative(setting) and (count := number_in(setting)):
                return count
        return 1 if "standalone" in self.launcher else None

    def each_value(self) -> list[tuple[str, Setting]]:
        return [*self.variables.items(), *self.job.alternatives]


def flag_name(option: str) -> str:
    """Return "tp-size" for --tp_size, as for model.tp_size."""
    return option.lstrip("-").rpartition(".")[2].replace("_", "-")


def _options(words: Sequence[Setting]) -> Options:
    """Index `--name value`, `--name=value` and `a.name=value`. A switch has the value ""."""
    options: Options = {}
    is_value = False
    for index, word in enumerate(words):
        found = _OPTION.fullmatch(shape_of(word))
        if is_value or not found:
            is_value = False
            continue
        name = flag_name(found[2])
        shape, parts = found[3], [word]
        if shape is None:
            shape, following = "", words[index + 1 : index + 2]
            if following and not shape_of(following[0]).startswith("-"):
                shape, parts, is_value = shape_of(following[0]), [word, *following], True
        options.pop(name, None)
        options[name] = _written(shape, parts)
    return options


def _written(shape: str, words: Sequence[Setting]) -> Written:
    """Return an option's value, with the lines of the words that it was made from."""
    value = None if any(hole in shape for hole in HOLES) else shape
    return Written(value, words[0].site, shape, lines_of(*words), any(map(is_tentative, words)))
