"""Tells the user, and their pager, of each finding as soon as it has stopped changing."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from commsan.analysis.recordings.stall_history import has_ended
from commsan.model.finding import Finding
from commsan.model.report import Report
from commsan.model.secrets import mask
from commsan.render.json import render_json
from commsan.render.plain import printable, terminal_width, wants_colour, write_line
from commsan.render.text import render_finding, render_text
from commsan.supervisor.options import RunOptions

HOOK_DEADLINE_S = 30
_ENDING_S = 1.0
_STEADY_S = 1.0
_HOOKS_LIMIT = 32
_STILL_IN_SIGHT_BYTES = 400

_Identity = tuple[object, ...]


class Notifier:
    """Prints findings on stderr, once each, and runs the --on-finding command for them."""

    def __init__(
        self, options: RunOptions, output_bytes: Callable[[], int | None] = lambda: None
    ) -> None:
        self._options, self._output_bytes = options, output_bytes
        self._first_seen: dict[tuple[_Identity, tuple[int, ...]], float] = {}
        self._told: set[_Identity] = set()
        self._printed: dict[_Identity, tuple[Finding, int]] = {}  # and the job's output by then
        self._hooks: list[threading.Thread] = []
        self._is_closed = threading.Event()

    def say(self, text: str) -> None:
        self._print(f"commsan: {printable(mask(text))}")

    def steady(self, findings: Sequence[Finding], now: float) -> list[Finding]:
        """Return those that have stood for a moment, since a late rank can change the blame."""
        keyed = {(_identity(f), f.ranks): f for f in findings if f.severity != "note"}
        self._first_seen = {key: self._first_seen.get(key, now) for key in keyed}
        return [f for key, f in keyed.items() if now - self._first_seen[key] >= _STEADY_S]

    def take_as_told(self, findings: Sequence[Finding]) -> None:
        """Another node tells of these, and the pager is to ring once."""
        self._told.update(map(_identity, findings))

    def tell(self, findings: Sequence[Finding]) -> None:
        for finding in self._page_news(findings):
            colour, width = wants_colour(sys.stderr), terminal_width(sys.stderr)
            self._print(f"\ncommsan: {render_finding(finding, colour, width)}\n")
            if (so_far := self._output_bytes()) is not None:
                self._printed[_identity(finding)] = finding, so_far

    def headline(self, findings: Sequence[Finding]) -> None:
        """For when the full report is to follow, after whatever the job prints as it ends."""
        for finding in self._page_news(findings):
            self.say(f"{finding.severity}[{finding.cause}]: {finding.summary}")

    def refer(self, report: Report, out: Path) -> None:
        """Point to the report that another node has written."""
        unwritten = [gap for gap in report.gaps if Path(gap.file).name == "report.json"]
        for gap in unwritten:
            self.say(f"{gap.file} {gap.summary}")
        if root := report.root_cause:
            where = "" if unwritten else f" (the report is in {out})"
            self.say(f"error[{root.cause}]: {root.summary}{where}")

    def conclude(self, report: Report, whereabouts: str) -> None:
        self._page_news([finding for finding in report.findings if finding.severity != "note"])
        shown = replace(report, findings=tuple(map(self._without_repeats, report.findings)))
        self._print("\n" + render_text(shown, wants_colour(sys.stderr), terminal_width(sys.stderr)))
        if report.recorder_reason and self._options.recorder == "auto":
            self.say(f"recorded in Python: {report.recorder_reason}")
        if whereabouts:
            self.say(whereabouts)

    def wait_for_pager(self) -> None:
        for hook in self._hooks:
            hook.join()

    def end_pager(self) -> None:
        """Nothing would hold it to its deadline once we have gone."""
        self._is_closed.set()
        for hook in self._hooks:
            hook.join(_ENDING_S)

    def _print(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            write_line(self._options.erase + text, sys.stderr)

    def _without_repeats(self, finding: Finding) -> Finding:
        printed, then = self._printed.get(_identity(finding), (None, 0))
        so_far = self._output_bytes()
        # A relay that has been restarted counts from zero again.
        if printed is None or so_far is None or not 0 <= so_far - then <= _STILL_IN_SIGHT_BYTES:
            return finding
        if (printed.ranks, printed.sites) != (finding.ranks, finding.sites):
            return finding
        return replace(
            finding,
            context=(*(c for c in finding.context if c not in printed.context), "in full above"),
            evidence=tuple(each for each in finding.evidence if each not in printed.evidence),
            fix=tuple(each for each in finding.fix if each not in printed.fix),
            fallout=tuple(each for each in finding.fallout if each not in printed.fallout),
            sites=(),
            sides=(),
            hosts=(),
            references=(),
        )

    def _page_news(self, findings: Sequence[Finding]) -> list[Finding]:
        news = [f for f in findings if _identity(f) not in self._told and not has_ended(f)]
        self._told.update(map(_identity, news))
        for finding in news if self._options.on_finding else ():
            if len(self._hooks) < _HOOKS_LIMIT and not self._is_closed.is_set():
                hook = threading.Thread(target=self._page, args=[finding], daemon=True)
                hook.start()
                self._hooks.append(hook)
        return news

    def _page(self, finding: Finding) -> None:
        command = self._options.on_finding
        try:
            # The job's stdout is the job's alone, and so are the signals that end it.
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=2, start_new_session=True
            ) as hook:
                line = f"{_one_line(finding)}\n".encode()
                talk = threading.Thread(target=hook.communicate, args=[line], daemon=True)
                talk.start()
                began = time.monotonic()
                while talk.is_alive():
                    waited_s = time.monotonic() - began
                    if waited_s > HOOK_DEADLINE_S or self._is_closed.is_set():
                        os.killpg(hook.pid, signal.SIGKILL)
                        self.say(f"--on-finding was ended after {waited_s:.0f} s")
                        return
                    talk.join(0.1)
        except OSError as error:
            self.say(f"--on-finding cannot run {command[0]}: {error.strerror}")
        else:
            if hook.returncode:
                self.say(f"--on-finding failed with status {hook.returncode}")


def _one_line(finding: Finding) -> str:
    return " ".join(line.strip() for line in render_json(finding).split("\n"))


def _identity(finding: Finding) -> _Identity:
    lines = frozenset(
        (site.file, site.line) for site in finding.sites[:1] if site.label != "is here"
    )
    return finding.cause, finding.severity, finding.attempt, lines or finding.ranks
