"""What a line's own form says of its message: only quoted, handled, or a process's last."""

import re

from commsan.model.log_signature import ENDINGS, Signature
from commsan.model.logs import ErrorDisposition
from commsan.readers.logs.prefixes import LogLine
from commsan.readers.logs.tracebacks import RECOVERY_WORDS, Raised

_ONLY_QUOTES = re.compile(
    r"\++ (?:[a-z\[./][^\s:]*|\w+=\S*) "  # a command under `set -x`
    r"|\s*\w+ \.{3,} \[[\"']"  # a list in a dump of arguments
    r"|\S+\.py::.* (?:PASSED|SKIPPED|XFAIL)\b"  # the name of a test that passed
    r"|\s*(?:declare -x |export )?_?[A-Z][A-Z0-9_]+=|.{0,40}environ\(\{"  # the environment
    r"|\s*\{?[\"']_?[A-Z][A-Z0-9_]+[\"']: [\"']"  # the same as JSON or a dictionary
    r"|\s*warnings\.warn\("  # the source of a warning
)
_MILD = re.compile(r"^.{0,100}?(?<!NCCL )(?<!=)\b(?:WARNING|INFO|DEBUG)\b|^\W*(?i:warning)\b")
_PYTHON_WARNING = re.compile(r"\.py:\d+: \w*Warning: (?!.*(?:Traceback|Error))")
_UNCAUGHT_IN_CPP = re.compile(r"\s*what\(\):")
_ALWAYS_FINAL = (*ENDINGS, "process.host-oom", "device.hardware", "device.kernel-fault")


def only_quotes(line: LogLine) -> bool:
    return line.body_shape.of(_ONLY_QUOTES.match) is not None


def disposition_of(
    line: LogLine, signature: Signature, raised: Raised | None, traceback: Raised | None
) -> ErrorDisposition:
    """`raised` is the exception that the line states, and `traceback` the one it belongs to."""
    shape = line.body_shape
    if not raised and shape.of(_PYTHON_WARNING.search):
        return "handled"
    if raised and raised.disposition == "handled" and signature.cause in ENDINGS:
        return "handled"  # as in "Exception ignored in atexit callback"
    if signature.final or signature.cause in _ALWAYS_FINAL or shape.of(_UNCAUGHT_IN_CPP.match):
        return "fatal"
    disposition = raised.disposition if raised else "said"
    if disposition in ("said", "caught") and not (traceback and traceback.chain):
        is_mild = line.level in ("WARNING", "INFO") or shape.of(_MILD.search)
        if shape.of(RECOVERY_WORDS.search) or (is_mild and not line.native):
            return "handled"
    is_bare = disposition == "raised" and not (traceback and traceback.frames)
    return "handled" if is_bare and line.level in ("WARNING", "INFO", "DEBUG") else disposition
