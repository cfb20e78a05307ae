"""Replaces user names, host names, addresses and home paths, so that a report can be shared."""

import getpass
import ipaddress
import platform
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from commsan.model.report import Report
from commsan.model.strings import map_strings
from commsan.render.identities import ADDRESS, ANONYMOUS, DOMAIN, HOME, HOST_LIST, names_in

_NOT_AN_IP = re.compile(r"(?:[0-9A-Fa-f]{2}:){5}[0-9A-Fa-f]{2}|ip(?:-\d+){4}")  # a MAC, or EC2's
_TOKEN = re.compile(r"[A-Za-z0-9]+")
_MAX_SERIES = 32


class Redactor:
    """Gives each name one alias, which it keeps across all the reports that it redacts."""

    def __init__(self) -> None:
        self._aliases: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._lengths: dict[str, set[int]] = {}  # of the known names, by their first token

    def redact(self, report: Report) -> Report:
        self._learn_fields(report)
        texts = dict.fromkeys(f"{name}={value}" for name, value in report.settings.items())
        map_strings(report, lambda text: texts.setdefault(text) or text)
        for text in texts:
            for kind, name in names_in(text):
                self._learn(kind, name)
        self._learn_siblings(texts)
        self._learn("host", platform.node())
        with suppress(KeyError, OSError):  # a container's uid often has no name
            self._learn("user", getpass.getuser())
        # cuBLAS 12.4.5.8 is not an address.
        versions = {text for text in report.versions.values() if text.replace(".", "").isdigit()}
        replace = cache(self._replace)
        return map_strings(report, lambda text: text if text in versions else replace(text))

    def redact_text(self, text: str) -> str:
        """Redact text that goes with the reports redacted so far."""
        for kind, name in names_in(text):
            self._learn(kind, name)
        return self._replace(text)

    def _learn_fields(self, report: Report) -> None:
        hosts = [rank_set.host for rank_set in report.ranks] + list(report.exclude)
        for finding in report.findings:
            hosts += [*finding.hosts, *(gpu.split(":")[0] for gpu in finding.gpus if ":" in gpu)]
            for pod in finding.pods:
                self._learn("pod", pod)
        for host in hosts:
            self._learn("host", host)

    def _learn_siblings(self, texts: Iterable[str]) -> None:
        """Learn hosts that are numbered like known ones: node07, if node01 is a host."""
        hosts = (name for name, alias in self._aliases.items() if alias.startswith("host-"))
        series = dict.fromkeys(re.sub(r"\d", r"\\d", re.escape(host)) for host in hosts)
        numbered = [pattern for pattern in series if r"\d" in pattern][:_MAX_SERIES]
        if numbered:
            sibling = re.compile(rf"(?i)(?<![a-z0-9])(?:{'|'.join(numbered)})(?![a-z0-9])")
            for name in sibling.findall("\n".join(texts)):
                self._learn("host", name)

    def _learn(self, kind: str, name: str) -> None:
        name = name.lower().strip("._")
        first = _TOKEN.match(name)
        if not first or ANONYMOUS.issuperset(name.split(".")) or not re.search("[a-z]", name):
            return
        short = name.split(".")[0] if kind == "host" else name
        alias = self._alias(kind, name if short in ANONYMOUS or short.isdigit() else short)
        self._aliases.setdefault(name, alias)
        self._lengths.setdefault(first.group(), set()).update((len(name), len(short)))

    def _alias(self, kind: str, name: str) -> str:
        if name not in self._aliases:
            self._counts[kind] += 1
            self._aliases[name] = f"{kind}-{self._counts[kind]}"
        return self._aliases[name]

    def _replace(self, text: str) -> str:
        text = HOME.sub(lambda match: f"/home/{match.group(1)}", text)
        text = HOST_LIST.sub(self._replace_host_list, text)
        return ADDRESS.sub(self._replace_address, self._replace_names(text))

    def _replace_names(self, text: str) -> str:
        """Look names up by their first token: one pattern of 2,000 hosts would be slow."""
        pieces, done = [], 0
        for token in _TOKEN.finditer(text):
            start = token.start()
            lengths = self._lengths.get(token.group().lower(), ()) if start >= done else ()
            for end in sorted((start + length for length in lengths), reverse=True):
                alias = self._aliases.get(text[start:end].lower())
                if alias and not text[end : end + 1].isalnum():
                    pieces += [text[done:start], alias]
                    domain = DOMAIN.match(text, end) if alias.startswith("host-") else None
                    done = domain.end() if domain else end
                    break
        return "".join(pieces) + text[done:]

    def _replace_host_list(self, match: re.Match[str]) -> str:
        """Replace Slurm's node[01-04], but not a tensor's float32[8,16]."""
        stem, _, numbers = match.group().partition("[")
        is_shape = "-" not in numbers and not numbers.startswith("0") and not stem.endswith("-")
        return match.group() if is_shape else self._alias("hosts", match.group().lower())

    def _replace_address(self, match: re.Match[str]) -> str:
        text = match.group()
        if not _NOT_AN_IP.fullmatch(text):
            try:
                address = ipaddress.ip_address(text)
            except ValueError:
                return text
            if address.is_loopback or address.is_unspecified or text.lower() == "::ffff":
                return text
        return self._alias("address", text.lower())
