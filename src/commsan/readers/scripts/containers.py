"""What docker, podman, singularity and apptainer pass into a container."""

import re

from commsan.model.config import Setting
from commsan.model.finding import Site
from commsan.readers.scripts.context import ScriptContext
from commsan.readers.scripts.envfile import apply_docker_env_file, apply_env_file
from commsan.readers.scripts.options import split_options
from commsan.readers.scripts.scope import Scope, Words
from commsan.readers.scripts.sizes import docker_bytes
from commsan.readers.scripts.text import Text

DEFAULT_SHM_BYTES = str(64 * 2**20)
_DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|gpu|nccl|mpi)"
)
_SINGULARITY_VALUED = re.compile(
    r"-[BHWSo]|--(bind|env|env-file|home|workdir|pwd|cwd|overlay|scratch|mount|app|hostname"
    r"|network|network-args|no-mount|security|dns|add-caps|drop-caps)"
)


def docker_scope(site: Site | None, outer: Scope) -> Scope:
    """Return a new container as Docker makes it by default. It inherits no variables."""
    scope = Scope(facts=dict(outer.facts))
    scope.facts.pop("stack", None)
    scope.facts.pop("memlock-bytes", None)
    scope.facts["container"] = Setting("docker", site)
    scope.facts["shm-bytes"] = Setting(DEFAULT_SHM_BYTES, site)
    scope.facts["numa"] = Setting("no", site)
    return scope


def apply_docker_option(name: str, value: Text, scope: Scope, context: ScriptContext) -> None:
    """Apply one of `docker run`'s options, which compose files have too."""
    chars = value.chars
    if name == "--shm-size":
        if "shm-bytes" in scope.facts:
            scope.facts["shm-bytes"] = Setting(docker_bytes(chars), value.site)
    elif name in ("", "--ipc") or (
        name in ("-v", "--volume", "--mount", "--tmpfs") and "/dev/shm" in chars
    ):
        if chars not in ("private", "shareable"):
            scope.facts.pop("shm-bytes", None)
    elif name in ("--gpus", "--runtime") or (name == "--device" and "nvidia" in chars):
        scope.facts["gpus"] = value.setting()
    elif name == "--ulimit":
        limit, _, size = chars.partition(":")[0].partition("=")
        if limit == "memlock":
            scope.facts["memlock-bytes"] = Setting(size, value.site)
        elif limit == "stack":
            scope.facts["stack"] = Setting("unlimited" if size == "-1" else size, value.site)
    elif name == "--env-file":
        read_env_file(value, scope, context)
    if name in ("", "--privileged", "--security-opt") or (
        name == "--cap-add" and re.search("(?i)SYS_NICE|ALL", chars)
    ):
        scope.facts.pop("numa", None)


def read_env_file(
    name: Text, scope: Scope, context: ScriptContext, docker_caller: Scope | None = None
) -> None:
    """`docker_caller` is the scope of a `docker run`, which has a format of its own."""
    if (text := context.open(name)) is None:
        scope.complete = False
        context.gap(name.last_site, "names a file of variables that could not be read")
    elif docker_caller:
        unknown = apply_docker_env_file(text, scope, docker_caller)
        context.not_understood(unknown, "NAME=value, as docker needs it,")
    else:
        context.not_understood(apply_env_file(text, scope), "NAME=value")


def enter_docker(
    words: Words, verb: int, outer: Scope, context: ScriptContext
) -> tuple[Words, Scope]:
    options, rest = split_options(words[verb + 1 :], lambda n: not _DOCKER_SWITCH.fullmatch(n))
    scope = docker_scope(words[0].site, outer)
    if words[verb].chars == "exec" or (rest and rest[0].known is None and len(rest[0]) == 1):
        apply_docker_option("", Text(), scope, context)  # its options are not all here
        scope.complete = False
    is_compose = any(word.chars == "compose" for word in words[:verb])
    for name, value, _ in options:
        if name == "--env-file" and not is_compose:
            read_env_file(value, scope, context, outer)
        else:
            apply_docker_option(name, value, scope, context)
    entry: Words = ()
    for name, value, _ in options:  # -e wins over --env-file, wherever it stands
        if name in ("-e", "--env", ""):
            scope.export_pair(value, outer)
        elif name == "--entrypoint":
            entry = (value,)
    if rest and words[verb].chars != "exec":
        scope.image = rest[0].setting(rest[0].last_site)
    return (*entry, *rest[1:]), scope


def enter_singularity(
    words: Words, verb: int, outer: Scope, context: ScriptContext
) -> tuple[Words, Scope]:
    options, rest = split_options(words[verb + 1 :], _SINGULARITY_VALUED.fullmatch)
    scope = outer.child()
    inherited = scope.variables
    if any(o.name in ("-e", "--cleanenv", "-C", "--containall", "--compat") for o in options):
        scope.variables = {}
    for name, binding in list(inherited.items()):
        if found := re.fullmatch(r"(?:SINGULARITY|APPTAINER)ENV_(\w+)", name):
            scope.variables[found[1]] = binding
    for name, value, _ in sorted(options, key=lambda option: option.name != "--env-file"):
        if name == "--env-file":
            read_env_file(value, scope, context)
        elif name in ("--env", ""):
            for pair in value.split(r".+?(?=,\w+=|$)"):
                scope.export_pair(pair.without("^,"))
    if rest:
        scope.image = rest[0].setting(rest[0].last_site)
    return rest[1:], scope
