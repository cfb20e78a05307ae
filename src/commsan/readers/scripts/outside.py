"""What can be said of a value that comes from outside a script, though it is not known."""

import re

from commsan.model.launch import (
    CALLERS_WORDS,
    OWN_HOST,
    OWN_INDEX,
    OWN_MOMENT,
    OWN_NUMBER,
    SAME_EVERYWHERE,
    UNKNOWN,
)
from commsan.readers.scripts.scope import Scope

OWN_INDEXES = ("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID")
_VARIABLES = {
    SAME_EVERYWHERE: r"SLURM_(JOB_?ID|JOB_NAME|SUBMIT_DIR)|PWD|HOME|USER|SCRATCH",
    OWN_HOST: r"HOSTNAME|SLURMD_NODENAME",
    OWN_NUMBER: r"S?RANDOM|SLURM_(NODEID|PROCID)",
    OWN_MOMENT: r"\$|BASHPID|SLURM_TASK_PID|EPOCHSECONDS",
    CALLERS_WORDS: r"[@*]",
}
# A name that is edited is left out: scripts derive the first node's name from their own.
_COMMANDS = {
    OWN_HOST: r"(hostname( +(-[sfA]|--(short|fqdn|long)))?|uname -n|cat /etc/hostname)"
    r"( *\| *cut -d *\S*\.\S* -f *1)?"
    r"|(hostname +(-[iI]|--ip-address|--all-ip-addresses)|ifconfig.*?|ip( -\S+)* a(ddr)?\b.*?)"
    r"( *\| *(awk|cut|head|tail|grep|tr|xargs)\b[^|]*)*",
    OWN_NUMBER: r"(uuidgen|mktemp|openssl rand|shuf(?!.*random-source))\b.*"
    r"|.*(/dev/urandom|/random/uuid|\| *shuf\b).*"
    r"|python[\d.]* -c (?!.*seed).*(\.bind\(|randint|uuid4).*",
    OWN_MOMENT: r"date +\S*%[sSN]\S*",
}


def hole_for_variable(name: str, scope: Scope) -> str:
    if name in OWN_INDEXES and "fan-out" not in scope.facts:
        return OWN_INDEX
    return _first_that_fits(_VARIABLES, name)


def hole_for_command(source: str, scope: Scope) -> str:
    """`source` is a substitution or a piece of arithmetic, with its brackets."""
    source = source.strip()[:400]
    inner = source[1 + source.startswith("$") : -1].strip()
    # Division may give several nodes one number on purpose.
    if re.match(r"\(|expr\s", inner) and "/" not in inner:
        for name in re.findall(r"[A-Za-z_]\w*|(?<=\$)\$", inner):
            bound = scope.variables.get(name)
            value = bound.text.chars if bound else hole_for_variable(name, scope)
            if found := re.search(f"[{OWN_NUMBER}{OWN_MOMENT}]", value):
                return found[0]
    return _first_that_fits(_COMMANDS, inner)


def _first_that_fits(patterns: dict[str, str], text: str) -> str:
    return next((hole for hole, fits in patterns.items() if re.fullmatch(fits, text)), UNKNOWN)
