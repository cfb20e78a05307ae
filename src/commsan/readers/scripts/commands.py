"""Follows a command through its wrappers, such as srun, docker and bash -c, to the job itself."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

from commsan.knowledge.versions import package_name
from commsan.model.config import Setting
from commsan.readers.scripts.configs import named_configs
from commsan.readers.scripts.containers import enter_docker, enter_singularity
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.options import split_options
from commsan.readers.scripts.scope import Scope, Words
from commsan.readers.scripts.slurm import STEP_SIZES, enter_step, forget_step_size
from commsan.readers.scripts.text import UNKNOWABLE, Text, joined

_SHELL = re.compile(r"(ba|z|da|k)?sh")
_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHER = re.compile(
    r"torchrun|ft_launcher|torch\.distributed\.(run|launch)|deepspeed|accelerate|vllm(\..+)?"
    r"|sglang\..+|horovodrun|composer|colossalai|tune|llamafactory-cli|swift|axolotl"
)
_WRAPPER = re.compile(
    r"srun|sbatch|mpirun|mpiexec(\.hydra)?|docker|podman|nvidia-docker|singularity|apptainer"
    r"|enroot|env|ssh"
)
_PASSES_ON = re.compile(
    r"exec|time|nohup|sudo|nice|timeout|stdbuf|setsid|numactl|taskset|nsys|uv|conda|mamba"
    r"|micromamba|poetry|pixi|commsan|command|salloc|shifter|ray"
)
_UTILITY = re.compile(
    r"echo|printf|cd|ls|cat|mkdir|rm|cp|mv|ln|tee|date|hostname|sleep|grep|sed|awk|pwd|which"
    r"|nvidia-smi|printenv|touch|chmod|pkill|kill|true|test|tar|rsync|git|wait|:"
)
_DEGREE = re.compile(r"--[\w.-]+parallel[-_](size|degree)\b")
_PIN = re.compile(r"([A-Za-z][\w.-]*)(?:\[.*\])?==(\d[\w.+]*)")


def _name(word: Text) -> str:
    return word.chars.rpartition("/")[2]


def _is_program(word: Text) -> bool:
    name = _name(word)
    kinds = (_SHELL, _PYTHON, _LAUNCHER, _WRAPPER, _UTILITY)
    return "=" not in word.chars and (
        name.endswith((".sh", ".py")) or name == "pip" or any(k.fullmatch(name) for k in kinds)
    )


def starts_program(word: Text) -> bool:
    """Say whether a command that begins with this word is one that we know."""
    return _is_program(word) or bool(_PASSES_ON.fullmatch(_name(word)))


def _from_program(words: Words) -> Words:
    """Skip a wrapper's options, where it has too many to list."""
    for index, word in enumerate(words):
        before = [earlier.chars for earlier in words[max(index - 2, 0) : index]]
        is_value = any(w.endswith("-mca") for w in before) or word.chars in ("true", "test")
        if _is_program(word) and not is_value:
            return words[index:]
    return ()


def note_pinned_versions(words: Iterable[Text], scope: Scope) -> None:
    for word in words:
        if pin := _PIN.fullmatch(word.chars):
            scope.versions[package_name(pin[1])] = Setting(pin[2], word.site)


class CommandReader:
    """Records a launch for each command that may be the job."""

    def __init__(self, context: ScriptContext, run_shell: Callable[[Text, Scope], None]) -> None:
        self.context, self.run_shell = context, run_shell

    def start(
        self, words: Words, scope: Scope, stdin: Text | None = None, inline: bool = False
    ) -> None:
        """`inline` says that the command was given settings of its own."""
        self.context.count_steps()
        names = [_name(word) for word in words]
        if not names or _UTILITY.fullmatch(names[0]):
            return
        if "install" in names[:5] and any(name.startswith("pip") for name in names[:3]):
            note_pinned_versions(words, scope)
        elif _PASSES_ON.fullmatch(names[0]):
            if names[1:2] not in (["install"], ["add"], ["create"], ["-v"]):
                unnamed = words[1:] if names[0] in ("exec", "time", "nohup") else ()
                self.start(_from_program(words[1:]) or unnamed, scope, stdin, inline)
        elif _WRAPPER.fullmatch(names[0]):
            self.context.note_unexported(scope)
            self._unwrap(words, scope, stdin)
        elif (
            _SHELL.fullmatch(names[0])
            or names[0].endswith((".sh", ".sbatch", ".slurm"))
            or words[0].chars in self.context.written
        ):
            self._shell(words, scope, stdin, inline)
        else:
            self._program(words, scope, inline)

    def _program(self, words: Words, scope: Scope, inline: bool) -> None:
        names = [_name(word) for word in words[:5]]
        module = names[names.index("-m") + 1 :] if "-m" in names else []
        is_launcher = any(_LAUNCHER.fullmatch(name) for name in (names[0], *module[:1]))
        may_be_job = _is_program(words[0]) or words[0].known is None or "/" in words[0].chars
        may_be_job |= any(_DEGREE.match(word.chars) for word in words)
        if names[1:2] in (["-c"], ["--version"]) or names[0].startswith("pip"):
            return
        if inline or is_launcher or may_be_job:
            self.context.note_unexported(scope)
            is_certain = inline or is_launcher or "fan-out" in scope.facts
            self.context.launch(scope, words, is_certain, named_configs(words, self.context))
        is_doubtful = inline and not (is_launcher or may_be_job or "fan-out" in scope.facts)
        self.context.doubtful_launches += is_doubtful
        is_known = inline or is_launcher or _is_program(words[0])
        self.context.open_ended = is_doubtful or not is_known

    def _unwrap(self, words: Words, outer: Scope, stdin: Text | None) -> None:
        name = _name(words[0])
        verbs = [i for i, word in enumerate(words[:4]) if word.chars in ("run", "exec", "create")]
        if name in ("srun", "sbatch", "ssh") or name.startswith("mpi"):
            words, outer = tuple(word.handed_on() for word in words), outer.handed_on()
            stdin = stdin and stdin.handed_on()
        if name in ("srun", "sbatch"):
            command, scope = enter_step(words, outer)
            if name == "sbatch":
                self._shell((Text.made("bash"), *command), scope, stdin, inline=True)
                return
        elif name.startswith("mpi") or name == "enroot":
            command, scope = _enter_mpi(words, outer)
        elif name == "env":
            command, scope = _enter_env(words, outer)
        elif name == "ssh":
            _, host_and_command = split_options(words[1:], re.compile("-[iplFoJ]").fullmatch)
            self.run_shell(stdin or joined(host_and_command[1:], " "), Scope(complete=False))
            return
        elif not verbs:
            return
        elif name in ("singularity", "apptainer"):
            command, scope = enter_singularity(words, verbs[0], outer, self.context)
        else:
            command, scope = enter_docker(words, verbs[0], outer, self.context)
            self.start_container(command, scope, stdin)
            return
        if (
            command
            and not _is_program(command[0])
            and command[0].known is None
            and (program := _from_program(command[1:]))
        ):
            command = program
            forget_step_size(scope)  # what came before it were more options
        self.start(command, scope, stdin, inline=True)

    def start_container(self, command: Words, scope: Scope, stdin: Text | None = None) -> None:
        """Start a container's command. With none, or only arguments, the image has the program."""
        image = scope.image.value or "" if scope.image else ""
        if "vllm" in image and not (command and _is_program(command[0])):
            command = (Text.made("vllm"), *command)
        before = len(self.context.jobs)
        self.start(command, scope, stdin, inline=True)
        if len(self.context.jobs) == before:
            self.context.launch(scope, command)

    def _shell(self, words: Words, outer: Scope, stdin: Text | None, inline: bool) -> None:
        rest, text = words, None
        if _SHELL.fullmatch(_name(words[0])):
            options, rest = split_options(words[1:], re.compile(r"-[a-z]*o").fullmatch)
            if rest and any(re.fullmatch(r"-[a-z]*c[a-z]*", option.name) for option in options):
                text, rest = rest[0], rest[1:]
            elif not rest:
                text = stdin
        if text is None and rest:
            text = self.context.open(rest[0])
        if text is None:
            if rest:
                self.context.gap(rest[0].last_site, "starts a script that could not be read")
            self.context.launch(replace(outer, complete=False), words, inline)
            return
        scope = outer.child()
        scope.positional = rest[1:]
        before = len(self.context.jobs)
        self.run_shell(text, scope)
        contained = scope.facts.keys() & {"fan-out", "container"} or scope.image
        if contained and len(self.context.jobs) == before:
            self.context.launch(scope, is_certain=False)


def _enter_env(words: Words, outer: Scope) -> tuple[Words, Scope]:
    options, rest = split_options(words[1:], re.compile(r"-[uC]|--unset|--chdir").fullmatch)
    scope = outer.child()
    for name, value, _ in options:
        if name in ("-i", "-", "--ignore-environment"):
            scope.variables = {}
        elif name in ("-u", "--unset"):
            scope.variables.pop(value.chars, None)
    while rest and re.match(r"\w+=", rest[0].chars):
        scope.export_pair(rest[0])
        rest = rest[1:]
    return rest, scope


def _enter_mpi(words: Words, outer: Scope) -> tuple[Words, Scope]:
    """Read mpirun's and enroot's variables, which stand among options too many to list."""
    scope = outer.child()
    if _name(words[0]) != "enroot":
        for fact in ("batch-shell", *STEP_SIZES):
            scope.facts.pop(fact, None)
        scope.facts["fan-out"] = Setting("mpirun", words[0].site)
    command = _from_program(words[1:])
    own = words[1 : len(words) - len(command)]
    for index, (switch, pair) in enumerate(pairwise(own)):
        if switch.chars in ("-genv", "-env") and "=" not in pair.chars and own[index + 2 :]:
            scope.export(pair.chars, own[index + 2], pair.site)
        elif switch.chars in ("-x", "-e", "--env", "-env", "-genv"):
            scope.export_pair(pair, outer)
        elif switch.chars in ("-n", "-np", "--np") and all(word.chars != ":" for word in words):
            scope.facts["tasks"] = pair.setting(switch.site)
    return command or (UNKNOWABLE,), scope
