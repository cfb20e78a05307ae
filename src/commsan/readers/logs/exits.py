"""How launchers say that a process ended."""

import re
from collections.abc import Set
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from commsan.knowledge.signatures.exits import SIGNAL_NAMES, SIGNAL_WORDS, WINDOWS_CODES
from commsan.model.logs import LineOrigin
from commsan.model.slurm import expand_ranges
from commsan.readers.logs.prefixes import LogLine

_SIGNAL = r"(?P<signal>SIG[A-Z]+|\d{1,2})"
_CODE = r"(?P<code>-?\d{1,10})"
_WORDS = "|".join(SIGNAL_WORDS)
_FORMS = {
    "failed (exitcode:": rf"exitcode: {_CODE}\)"
    r"(?: local_rank: (?P<local>\d+) \(pid: (?P<pid>\d+))?",
    "exitcode ": rf"^\s*exitcode +: {_CODE}(?: \(pid: (?P<pid>\d+))?",
    "exitcode: ": rf"^\s*exitcode: {_CODE} \(pid: (?P<pid>\d+)",
    "received by PID": rf"Signal {_SIGNAL} \(\w+\) received by PID (?P<pid>\d+)",
    "terminated with signal": rf"process (?P<local>\d+) terminated with signal {_SIGNAL}",
    "terminated with exit code": rf"process (?P<local>\d+) terminated with exit code {_CODE}",
    "terminated with the following": r"Process (?P<local>\d+) terminated with the following",
    "terminated with code": rf"Child process with PID (?P<pid>\d+) terminated with code {_CODE}",
    "exits with return code": rf"exits with return code = {_CODE}",
    "died with <Signals": rf"died with <Signals\.{_SIGNAL}",
    "non-zero exit status": rf"(?:python|torchrun|deepspeed).* non-zero exit status {_CODE}",
    "srun: error: ": r"srun: error: (?P<host>[\w.-]+): tasks? (?P<tasks>[\d,-]+): "
    rf"(?:Exited with exit code {_CODE}|(?P<word>{_WORDS}))",
    "exited on signal": r"process rank (?P<tasks>\d+) with PID \d+ on node (?P<host>[\w.-]+)\s+"
    rf"exited on\s+signal {_SIGNAL}",
    "KILLED BY SIGNAL": rf"KILLED BY SIGNAL: {_SIGNAL}",
    "died from signal": rf"rank (?P<tasks>\d+) died from signal {_SIGNAL}",
    "exited with code": rf"(?:rank (?P<tasks>\d+)|[-_]\d+|\)) exited with code {_CODE}",
    "died, exit code": rf"pid (?P<pid>\d+) died, exit code: {_CODE}",
    "crashed with exit code": rf"crashed with exit code {_CODE}",
    "Exit code: ": rf"^\s*Exit code: +{_CODE}",
    "Exit Code: ": rf"^\s*Exit Code: +{_CODE}",
    "xit code 13": r"[Ee]xit code (?P<code>13[4-9])\b",
}
_TABLE_HOST = re.compile(r"\s*host +: (\S+)")
_TABLE_RANK = re.compile(r"\s*rank *: (\d{1,7}) \(local_rank: (\d{1,7})\)")
_SIGNALLED = re.compile(r"(?:Sending|shutdown) process (\d{1,9})")
_STOPPING = ("CANCELLED AT", "srun: Terminating", "Job step aborted", "Received sigquit")
CUES = (*_FORMS, *_STOPPING, "host      : ", "(local_rank: ", "Root Cause", "closing signal")
_ROWS = ("exitcode ", "exitcode: ", "received by PID")
_FIRST_REPORTS = ("failed (", "terminated with", "exits with", "exited on")
MAX_TASKS = 4096
_compiled = cache(re.compile)


class Exit(Struct):
    """The end of some processes, as one line of a launcher reports it."""

    origins: list[LineOrigin]
    signal: str  # empty where the process exited by itself
    code: str
    first: str  # who calls this the first failure: torchrun's "agent", or a "launcher"
    sent: bool  # the launcher had told the process to stop


class Exits:
    """Reads the exits in one file, including the rows of torchrun's table of failures."""

    def __init__(self) -> None:
        self._rows: dict[LineOrigin, LineOrigin] = {}
        self._root_rows: set[LineOrigin] = set()
        self._signalled: set[tuple[int | None, int | None]] = set()
        self._stopping = False

    def read(self, line: LogLine, cues: Set[str]) -> Exit | None:
        reporter = line.origin
        self._stopping = self._stopping or not cues.isdisjoint(_STOPPING)
        if "closing signal" in cues and (found := _SIGNALLED.search(line.body)):
            self._signalled.add((reporter.task, int(found[1])))
        if "Root Cause" in cues:
            self._root_rows.add(reporter)
        elif "failed (exitcode:" in cues:
            self._root_rows.discard(reporter)
        if "host      : " in cues and (found := _TABLE_HOST.match(line.body)):
            # With a loopback address, torchrun calls every node by this name.
            host = reporter.host if found[1] == "localhost" else found[1]
            self._rows[reporter] = replace(reporter, host=host)
        elif "(local_rank: " in cues and (found := _TABLE_RANK.match(line.body)):
            row = self._rows.get(reporter, reporter)
            rank, local = map(int, found.groups())
            self._rows[reporter] = replace(row, rank=rank, local=local, assumed=False, pid=None)
        for cue in sorted(filter(_FORMS.__contains__, cues)):
            if found := _compiled(_FORMS[cue]).search(line.body):
                return self._exit(cue, found.groupdict(), reporter)
        return None

    def _exit(self, cue: str, fields: dict[str, str], reporter: LineOrigin) -> Exit | None:
        origin = LineOrigin(
            task=reporter.task, host=fields.get("host") or reporter.host, pod=reporter.pod
        )
        if cue in _ROWS:
            origin = self._rows.get(reporter, origin)
        elif cue == "terminated with code":
            origin = reporter
        for name in ("local", "pid"):
            if fields.get(name):
                origin = replace(origin, **{name: int(fields[name][:9])})
        code = int(fields.get("code") or cue == "terminated with the following")
        signal = fields.get("signal") or SIGNAL_WORDS.get(fields.get("word") or "", "")
        if code < 0 or 128 < code < 144:
            signal = str(-code if code < 0 else code - 128)
        signal = WINDOWS_CODES.get(code, signal)
        if signal.isdigit():
            signal = SIGNAL_NAMES.get(int(signal), f"signal {signal}")
        if not code and not signal:
            return None
        listed = fields.get("tasks") or ""
        numbers = [listed[:9]] if listed.isdigit() else expand_ranges(listed, MAX_TASKS)
        tasks = [replace(origin, task=int(number)) for number in numbers]
        first = reporter in self._root_rows if cue in _ROWS else cue.startswith(_FIRST_REPORTS)
        return Exit(
            tasks or [origin],
            signal,
            str(code),
            "agent" if cue == "failed (exitcode:" else "launcher" if first else "",
            self._stopping or (not first and (origin.task, origin.pid) in self._signalled),
        )
