"""A job's settings, indexed for the questions that reviews ask."""

import re
from collections.abc import Mapping

from commsan.analysis.settings.options import (
    LauncherCommand,
    flag_name,
    options_in,
    parse_launcher,
    written,
)
from commsan.knowledge.versions import versions_of
from commsan.model.config import Setting
from commsan.model.launch import JobSpec, is_tentative, number_in, shape_of
from commsan.model.torchrun import UNKNOWN_OPTIONS, TorchrunCommand, parse_torchrun

_IN_TORCHRUN_TERMS = {
    "num-machines": "nnodes",
    "num-nodes": "nnodes",
    "num-gpus": "nproc-per-node",
    "machine-rank": "node-rank",
    "main-process-ip": "master-addr",
    "main-process-port": "master-port",
    "H": "hostfile",
    "deepspeed-hostfile": "hostfile",
    "i": "include",
    **{name: name for name in ("node-rank", "master-addr", "master-port", "rdzv-backend")},
    # These have no counterpart.
    **{name: name for name in ("num-processes", "gpu-ids", "cpu", "distributed-type")},
    **{name: name for name in ("hostfile", "include", "no-ssh", "multi-gpu", "use-fsdp")},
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
        self.options = _by_flag_name(job.files.get("torchtitan") or {})
        for option in options_in(words):  # in the order in which they were last given
            self.options.pop(flag_name(option.spelling), None)
            self.options[flag_name(option.spelling)] = option.value
        torchrun = parse_torchrun([shape_of(word) for word in words])
        self.torchrun = words[torchrun.start] if torchrun else None
        # Where the program's own words begin, if it is a word that the script does not give.
        unknown = (
            [o.words.stop for o in torchrun.options if o.name == UNKNOWN_OPTIONS]
            if torchrun
            else []
        )
        self.after_program = unknown[0] if unknown else 1 + self.runs(r"python[\d.]*")
        other = None if torchrun else parse_launcher(words)
        if not words and "accelerate" in job.files:  # its config, given alone
            other = LauncherCommand("accelerate", [], is_whole=True)
        self.launcher_name = "torchrun" if torchrun else other.name if other else ""
        self.launcher_options = other.options if other else []  # accelerate's or deepspeed's
        self.launcher: Options = {}  # the launcher's own options, under torchrun's names
        if torchrun:
            self.launcher = self._torchrun_options(torchrun)
        elif other:
            self.launcher = self._other_options(other)

    def _torchrun_options(self, command: TorchrunCommand) -> Options:
        inherited = {
            name.removeprefix("PET_").lower().replace("_", "-"): setting
            for name, setting in self.variables.items()
            if name.startswith("PET_")
        }
        words = self.job.config.arguments
        return inherited | {
            option.name: written(option.value, words[option.words]) for option in command.options
        }

    def _other_options(self, command: LauncherCommand) -> Options:
        """Return the options of accelerate or deepspeed, and below them accelerate's config."""
        config = self.job.files.get("accelerate", {})
        options = _by_flag_name(config or {}) | _by_flag_name(
            {option.spelling: option.value for option in command.options}
        )
        own = {_IN_TORCHRUN_TERMS[k]: v for k, v in options.items() if k in _IN_TORCHRUN_TERMS}
        if config is None or not command.is_whole:
            own[UNKNOWN_OPTIONS] = Setting(None)
        return own

    def runs(self, program: str) -> bool:
        """Say whether a word of the command line, without its folders, matches."""
        return any(re.fullmatch(program, name) for name, _ in self.names)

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


def _by_flag_name(settings: Mapping[str, Setting]) -> Options:
    return {flag_name(name): setting for name, setting in settings.items()}
