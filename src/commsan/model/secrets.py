"""Recognises credentials by their names and their shapes, and masks them in text.

The recorder loads this into the job, so it imports only the standard library. The text may be
anything that a job printed, so each pattern either consumes what it scans or has a bound.
"""

from __future__ import annotations

import re
from functools import lru_cache

MASK = "***"
LONGEST_KEY = 20_000  # characters of a PEM key, the only secret that spans lines

_END = r"(?:_?\d*|_value|_string)$"
# A token or a key inside an argument's name is the model's: moe_token_dispatcher_type.
_SECRET_NAME = re.compile(
    r"(?i:secret|passw|passphrase|credential|(?:api|access|private)[_-]?key|webhook|_tls_|_magic"
    rf"|(?:token|key|(?<![a-z])(?:auth(?:ori[sz]ation)?|pwd|pass|cookie|psk)){_END})"
    r"|(?<![A-Z])(?:TOKEN|KEY|PSK|AUTH)(?![A-Z])"
)
# NCCL_IB_PKEY is an InfiniBand partition.
_LOOKS_SECRET = re.compile(
    r"(?i)(?<![a-z])(?:(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|special|image|next|first|last|per"
    r"|max|min|num)[_-]?token|key[_-]value(?=[_-])|ib_pkey|(?:for|back)ward[_-]pass)"
)
# In running text, a name that is not a variable's counts only by its last word, so that
# NoCredentialsError does not. A key is often a dictionary's or a store's, and a token a model's.
_CREDENTIAL = re.compile(
    r"(?i)(?:secret|passw(?:or)?d|passphrase|credentials?|webhook(?:[_-]?url)?|authori[sz]ation"
    r"|(?:api|access|private|secret|account|license|encryption|subscription|wandb)[_.-]?key"
    rf"(?:[_-]?id)?|token|(?<![a-z])(?:pwd|psk|cookie|auth)){_END}"
)

_QUOTE = r"""\\?["']"""
_SCHEME = r"(?i:(?:bearer|basic|token|negotiate) )"
_NAMED = re.compile(
    r"(?<![\w.-])(?P<declared>ENV |setenv )?(?P<name>[\w.-]+)"
    rf"(?:(?P<assigned>=(?!=)| set by environment to | \.{{2,}} |(?:{_QUOTE})?, value: )"
    rf"|(?:{_QUOTE}\]?|: str)? {{0,40}}(?::|=(?!=)) {{0,40}}"
    rf"|(?P<listed>{_QUOTE}, ?(?={_QUOTE}))|(?P<spaced> {{1,40}}(?!-)))"
)
_OPENING = re.compile(rf"(?:[bfr]?(?P<quote>{_QUOTE}))?(?P<scheme>{_SCHEME})?")
_QUOTED = {
    **{quote: re.compile(rf"(?:\\.|[^{quote}\n])*") for quote in "\"'"},
    **{f"\\{quote}": re.compile(rf"(?:(?!\\{quote}).)*") for quote in "\"'"},
}
_BARE = re.compile(r"""(?:(?![,;&][\w-]{1,40}=)[^\s"'])*""")
_PLACEHOLDER = re.compile(r"\$[({]|\$[A-Z_]{1,60}(?![a-z0-9])|\{[\w.{]{1,60}[}\[(]|<[\w -]{1,60}>")
# Source code that fetches a credential does not hold one.
_EXPRESSION = re.compile(
    r"(?i:none|null|true|false|str)(?![^\s,;)\]}])|[(\[{]|[a-z_][a-z_.]{0,80}[(\[]"
    r"|(?:self|args|opts?|cfg|config|settings|os)\.[a-z_]|[a-z_]{0,40}(?:token|key|password)[,)]"
    r"|[A-Z_]{0,40}(?:TOKEN|KEY|PASSWORD)[,)]"
)
_RANDOM = re.compile(r"(?=[a-zA-Z+/_-]{0,64}\d)(?=[\w+/-]{0,64}?[a-zA-Z0-9]{16})[^/]")
_WORD = re.compile(r"[A-Za-z][a-z]{0,20}(?: [a-zA-Z]|[.,:]? ?$)")
_NUMBER = re.compile(r"\d{1,7}\b")
_NAME_CUES = (
    *("secret", "pass", "credential", "key", "webhook", "_tls_", "_magic", "token", "auth"),
    *("pwd", "cookie", "psk"),
)

# Each pattern's first group stays, and the rest of its match is masked. It is tried only on lines
# that hold one of its cues, in lower case, and compiled only then.
_SHAPES = tuple(
    (cues.split(), pattern)
    for cues, pattern in (
        (
            "hf_ api_org_ ghp_ gho_ ghu_ ghs_ ghr_ gsk_ npm_ r8_ k_live_ k_test_ xai- dapi",
            r"()(?<![A-Za-z0-9])(?:(?:hf|api_org|gh[pousr]|gsk|npm|r8|[sr]k_live|[sr]k_test)_|xai-"
            r"|dapi(?=[0-9a-f]{32}))[A-Za-z0-9]{20,}",
        ),
        (
            "sk- _pat_ glpat- nvapi- wandb_v1_ xox aiza ya29. pypi-age",
            r"()(?<![A-Za-z0-9])(?:sk-(?=[a-z_-]{0,40}[A-Z\d]|[a-z]{20})|(?:github|dckr)_pat_"
            r"|glpat-|nvapi-|wandb_v1_|xox[abeprs]-|AIza|ya29\.|pypi-AgE)[\w-]{20,}",
        ),
        ("akia asia", r"()(?<![A-Za-z0-9])A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"),
        ("eyj", r"()(?<![\w-])eyJ[\w-]{8,}(?:\.[\w-]+){1,4}"),
        ("bearer", r"(\b[Bb]earer )(?![a-z]{1,15}\b[^-_.~+/])[\w.~+/-]{8,}=*"),
        ("basic", r"(\bBasic )(?=[A-Za-z][a-z]{0,20}[A-Z\d])[A-Za-z0-9+/]{12,}=*"),
        ("cookie:", r"""((?i:\bcookie): )[\w-]{1,80}=[^\n"']*"""),
        (
            "@",
            r"""(://)(?:[^\s/:"']{0,200}:(?!\d{1,5}[/,])(?:[^\s/"']{1,2000}|[^\s@"']{1,200})"""
            r"""|(?:(?<=http://)|(?<=https://))[^\s/"']{1,2000})(?=@(?!sha256:))""",
        ),
        (
            r"? & %26 %3f \u0026",
            r"(?i)((?:[?&;]|%26|%3F|\\u0026)(?:(?:x-[a-z]{1,8}-)?(?:signature|credential"
            r"|security-token)|sig|(?:aws|oss)accesskeyid|googleaccessid|key-pair-id|policy|key"
            r"""|token)(?:=|%3D))(?![{$])[^\s&"'<>)\\]+""",
        ),
        ("hooks", r"(hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[\w/-]+"),
        ("login", r"(\bwandb login (?:--[a-z-]{1,20} ){0,3})[\w-]{20,}"),
        ("login", r"""(\blogin\b[^\n|;&]{0,200}? -p ["']?)(?!["']?\$)[^\s"']+"""),
        ("curl", r"""(\bcurl\b[^\n|;&]{0,200}? (?:-u|--user)[ =]["']?)(?!["']?\$)[^\s"']+"""),
    )
)
_CUES = tuple(dict.fromkeys([*_NAME_CUES, *(cue for cues, _ in _SHAPES for cue in cues)]))
_PEM = (
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----)"
    rf"(?:(?s:(?!-----).){{1,{LONGEST_KEY}}}(?=-----END)"
    r"|(?:(?:\s|\\n){0,80}[A-Za-z0-9+/=]{24,})+)"
)


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a variable, an option or a configuration key is named like a credential."""
    return bool(_SECRET_NAME.search(_LOOKS_SECRET.sub("", name[-200:])))


def mask(text: str) -> str:
    """Return `text` with each token, key, password and URL signature replaced by `MASK`."""
    if "PRIVATE KEY" in text:
        text = re.sub(_PEM, rf"\1{MASK}", text)
    lowered = _lowered(text)
    cues = [cue for cue in _CUES if cue in lowered]
    if not cues:
        return text
    lines = zip(text.split("\n"), lowered.split("\n"))  # noqa: B905  Python 3.9 may run this.
    return "\n".join(
        _mask_line(line, low) if any(map(low.__contains__, cues)) else line for line, low in lines
    )


def _lowered(text: str) -> str:
    """Return the text to look for cues in. Every line of a training log counts its tokens."""
    return text.lower().replace("tokens", "s")


def _mask_line(line: str, lowered: str) -> str:
    for cues, pattern in _SHAPES:
        if any(map(lowered.__contains__, cues)):
            line = re.sub(pattern, rf"\1{MASK}", line)
    return _mask_named(line) if any(map(lowered.__contains__, _NAME_CUES)) else line


def _mask_named(line: str) -> str:
    kept, done, position = [], 0, 0
    while found := _NAMED.search(line, position):
        position = found.end()
        if is_secret_name(found["name"]):
            start, end = _secret_after(found)
            if end > start:
                kept += [line[done:start], MASK]
                done = position = end
    return "".join(kept) + line[done:]


def _secret_after(named: re.Match[str]) -> tuple[int, int]:
    """Return the span of the value that follows a secret name; an empty one if it is harmless."""
    line, name = named.string, named["name"]
    opening = _OPENING.match(line, named.end())
    assert opening is not None
    start, quote = opening.end(), opening["quote"]
    is_flag, is_variable = name.startswith("-"), name.isupper()
    harmless = (
        (named["spaced"] and not (is_flag or named["declared"]))
        or (named["listed"] and line.startswith("-", start))
        or _PLACEHOLDER.match(line, start)
        or (not quote and _EXPRESSION.match(line, start))
        or (name == "PWD" and line.startswith("/", start))
    )
    if not (harmless or opening["scheme"] or _RANDOM.match(line, start)):
        certain = is_variable or _CREDENTIAL.search(name[-40:])
        is_plain = not (quote or is_flag or is_variable or named["assigned"])
        # "could not refresh token: timed out" is a sentence, and "  token: abc" a line of YAML.
        in_prose = name.isalpha() and line[max(named.start() - 2, 0) : named.start()].strip()
        is_ordinary = _NUMBER.match(line, start) or (in_prose and _WORD.match(line, start))
        harmless = (
            not certain
            or (named["listed"] and not (is_flag or is_variable))
            or (is_plain and is_ordinary and "passw" not in name.lower())
        )
    if harmless:
        return start, start
    value = (_QUOTED[quote] if quote else _BARE).match(line, start)
    assert value is not None
    return start, start + len(value[0] if quote else value[0].rstrip(",;&)]}\\`"))
