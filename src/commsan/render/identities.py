"""Patterns that find user names, host names and addresses in a job's text."""

import re
from collections.abc import Iterator

# These identify nobody, and replacing them would make a finding harder to read.
ANONYMOUS = frozenset(
    """localhost localdomain root user users admin nobody ubuntu runner app main master worker node
    host rank gpu cpu nccl gloo cuda torch python train test none unknown shared data datasets
    checkpoints models logs cache tmp work job jobs run runs git the conda miniconda3
    anaconda3""".split()  # noqa: SIM905
)

_HOST = r"[A-Za-z0-9](?:[\w.-]{0,251}[A-Za-z0-9])?"
_USER = r"[A-Za-z_][\w.-]{0,63}"
_START = r"(?<![\w.-])"
_DOMAINS = "internal|local|localdomain|lan|corp|cluster|svc|edu|gov"
_FILE_ENDINGS = (".py", ".cc", ".cpp", ".cu", ".h", ".hpp", ".c", ".sh", ".log", ".out", ".so")

HOME = re.compile(
    r"(?:(?:/[\w.-]{1,64}){0,6}?/(?:homes?\d*|[Uu]sers?)(?:/[a-z](?=/))?|[A-Z]:\\+Users)"
    rf"[/\\]+({_USER})"
)
# What follows a host's short name: ".eng.example.com", but not ".log".
DOMAIN = re.compile(
    rf"(?:\.[A-Za-z0-9-]{{1,63}}){{0,8}}\.(?:{_DOMAINS}|com|org|net|cloud|(?!py|sh|gz|pt|so)[a-z]{{2}})"
    r"(?![A-Za-z0-9])"
)
HOST_LIST = re.compile(rf"{_START}[A-Za-z][\w-]{{0,63}}\[\d+[-,][\d,-]*\d\](?:[\w.-]*\w)?")
ADDRESS = re.compile(
    r"(?<![A-Za-z0-9.])(?<![Vv]ersion )(?<!==)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
    r"|(?<![\w:])(?:[0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f]{1,4}(?!\w|\.\d)"
    r"|(?<![A-Za-z0-9])ip(?:-\d{1,3}){4}(?!\d)"
)

_CONTEXTS = {
    "user": (
        HOME.pattern,
        rf"\b(?:USER|USERNAME|LOGNAME|\w{{1,40}}_(?:USER|ACCOUNT))=({_USER})",
        r"(?:torchinductor_|pytest-of-)([A-Za-z]\w*)",
        r"(?<![\w/])~([A-Za-z]\w*)/",
        rf"{_START}({_USER})@(?!sha256:)[A-Za-z0-9]",
        rf"{_START}/(?:scratch\d*|fsx|u)/({_USER})/",
    ),
    "host": (
        rf"{_START}({_HOST}):\w+(?::\w+)? \[\d+\] ",  # NCCL
        rf"\bprocess(?:es)?(?: \d+)? on (?=[\w.-]*\d)({_HOST})",
        rf"(?<!\w)\[({_HOST}):\d+(?:\s*:\d+(?::\d+)?)?\]",  # Open MPI, UCX
        rf"\[({_HOST})\]:\d{{2,5}}\b",  # c10d's sockets
        rf"\b(?:to|on|of|at) \(({_HOST}), \d{{2,5}}\)",
        rf"\w@(?!sha256:)({_HOST})",
        rf"(?i)\bhost(?:name)?\s*[:=]\s*['\"]?({_HOST})(?=['\",)]|\s*$)",
        rf"(?i)(?:[_-]addr|_host|hostname|node_?name|nodelist|endpoint)=['\"]?({_HOST})(?![\w.-]*\[)",
        rf"--(?:master[_-]addr|rdzv[_-]endpoint) (?![A-Z_]+\b)({_HOST})",
        rf"\b(?:tcp|ssh|etcd|redis|ray|grpc|https?)://({_HOST})(?=:\d)",
        rf"\b(?:to|on|from|at|peer) ({_HOST})(?::\d{{4,5}}\b|<\d+>)",
        rf"\bON ({_HOST}) CANCELLED",
        rf"\bsrun: (?:error: )?({_HOST}): tasks? \d",
        rf"\b(?:on|from) (?:node|host) (?=[\w.-]*\d)({_HOST})",
        rf"The node '({_HOST})_\d+_\d+'",  # torchrun's rendezvous
        rf"{_START}((?!threading\.|self\.)(?:[A-Za-z0-9-]{{1,63}}\.){{1,8}}(?:{_DOMAINS}))(?![\w.-]*\w)",
    ),
}
_PATTERNS = [
    (kind, re.compile(context)) for kind, contexts in _CONTEXTS.items() for context in contexts
]


def names_in(text: str) -> Iterator[tuple[str, str]]:
    """Yield "user" or "host", and the name, for each name that its context identifies."""
    for kind, pattern in _PATTERNS:
        for name in pattern.findall(text):
            if len(name) > 1 and not name.endswith(_FILE_ENDINGS):
                yield kind, name
