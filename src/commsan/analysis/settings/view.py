"""A job's settings, indexed for the questions that reviews ask."""

import re
from collections.abc import Sequence

from commsan.knowledge.versions import versions_of
from commsan.model.config import Setting
from commsan.model.finding import Certainty, Evidence, Finding, Severity
from commsan.model.launch import (
    HOLES,
    JobSpec,
    Written,
    is_tentative,
    lines_of,
    number_in,
    shape_of,
)

_TORCHRUN = re.compile(r"torchrun|ft_launcher|torch\.distributed\.(run|launch)")
_TORCHRUN_SWITCHES = re.compile(r"standalone|m|module|no-python|run-path|use-env|virtual-local.*")
_OPTION = re.compile(r"(?s)(--?|\+*(?=[\w.]+=))([A-Za-z][\w.-]*)(?:=(.*))?")

Options = dict[str, Setting]


class JobView:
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
        start = next((i for i, (n, _) in enumerate(self.names) if _TORCHRUN.fullmatch(n)), None)
        self.torchrun = None if start is None else words[start]
        self.launcher = self._launcher_options(None if start is None else words[start + 1 :])

    def _launcher_options(self, after_torchrun: Sequence[Setting] | None) -> Options:
        """Return the options of torchrun, accelerate or deepspeed, under torchrun's names."""
        if after_torchrun is not None:
            inherited = {
                name[4:].lower().replace("_", "-"): setting
                for name, setting in self.variables.items()
                if name.startswith("PET_")
            }
            return inherited | _options(after_torchrun, until_program=True)
        if not any(name in ("accelerate", "deepspeed") for name, _ in self.names):
            return {}
        spellings = {
            "num-machines": "nnodes",
            "num-nodes": "nnodes",
            "machine-rank": "node-rank",
            "node-rank": "node-rank",
            "main-process-ip": "master-addr",
            "master-addr": "master-addr",
            "rdzv-backend": "rdzv-backend",
        }
        return {spellings[k]: v for k, v in self.options.items() if k in spellings}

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


def _options(words: Sequence[Setting], until_program: bool = False) -> Options:
    """Index `--name value`, `--name=value` and `a.name=value`. A switch has the value ""."""
    options: Options = {}
    is_value = False
    for index, word in enumerate(words):
        found = _OPTION.fullmatch(shape_of(word))
        if is_value or not found:
            if until_program and not is_value:
                if word.value is None and not shape_of(word).endswith(".py"):
                    options["unknown"] = word
                    continue
                break
            is_value = False
            continue
        name = found[2].rpartition(".")[2].replace("_", "-")
        shape, parts = found[3], [word]
        if shape is None:
            shape, following = "", words[index + 1 : index + 2]
            switch = until_program and _TORCHRUN_SWITCHES.fullmatch(name)
            if following and not switch and not shape_of(following[0]).startswith("-"):
                shape, parts, is_value = shape_of(following[0]), [word, *following], True
        value = None if any(hole in shape for hole in HOLES) else shape
        tentative = any(map(is_tentative, parts))
        options.pop(name, None)
        options[name] = Written(value, word.site, shape, lines_of(*parts), tentative)
    return options


def finding(
    cause: str,
    severity: Severity,
    certainty: Certainty,
    summary: str,
    *,
    at: Sequence[Setting],
    consequence: str,
    fix: Sequence[str],
    sources: Sequence[str],
    hints: Sequence[Setting] = (),
) -> Finding:
    """Build a finding on the settings `at`. One that may not apply is neither error nor proven."""
    if any(map(is_tentative, at)):
        severity = "warning" if severity == "error" else severity
        certainty = "likely" if certainty == "proven" else certainty
    sites = lines_of(*at)
    quoted = [site for site in lines_of(*hints) if site not in sites]
    return Finding(
        cause=cause,
        severity=severity,
        certainty=certainty,
        summary=summary,
        context=(consequence,),
        sites=sites,
        evidence=tuple(Evidence(file=s.file, line=s.line, text=s.code) for s in quoted[:2]),
        fix=tuple(fix),
        references=tuple(sources),
    )
