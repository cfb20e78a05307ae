"""Tells how long files have not been rewritten, on a host whose clock may differ from theirs."""

from collections.abc import Mapping
from typing import NamedTuple

from commsan.model.news import Silence
from commsan.readers.recording.published import Version

LONG_S = 10.0
WATCH_S = 5.0  # a supervisor at work writes about every 2 s, also in a calm or a large job
_AHEAD_S = 1.0  # a file's time may be this far ahead of ours, and the clocks still count as one


class Look(NamedTuple):
    """When some files were read."""

    began: float  # by a steady clock
    wall: float  # the same moment by this host's
    took_s: float = 0.0


class _Seen(NamedTuple):
    version: Version
    since: float
    is_witnessed: bool  # another version was seen before it


class Silences:
    """A file that is seen to change is news whatever its time, and shows what the time is there.

    Without `trusts_times`, nothing else is news: a job that has just been killed has new files too.
    """

    def __init__(self, trusts_times: bool = True) -> None:
        self._trusts_times = trusts_times
        self._seen: dict[str, _Seen] = {}
        self._offset_s: float | None = None  # from the steady clock to the files'
        self.doubtful: list[float] = []  # the silences that seem long and have hardly been watched

    def update(self, versions: Mapping[str, Version], look: Look) -> dict[str, Silence]:
        now, before = look.began, self._seen
        changed = {name: v for name, v in versions.items() if name in before}
        changed = {name: v for name, v in changed.items() if v != before[name].version}
        self._seen = {
            name: _Seen(version, now, True)
            if name in changed
            else before.get(name, _Seen(version, now, False))
            for name, version in versions.items()
        }
        if changed:
            self._offset_s = max(version.written for version in changed.values()) - now
        theirs = look.wall if self._offset_s is None else now + self._offset_s
        silences, self.doubtful = {}, []
        for name, (version, since, is_witnessed) in self._seen.items():
            watched_s, age_s = now - since, theirs - version.written
            seconds = watched_s if is_witnessed else max(watched_s, age_s)
            # A time that lay in the future when it was first read says nothing.
            is_dated = self._trusts_times and age_s - watched_s > -_AHEAD_S - look.took_s
            is_long = seconds > LONG_S or not (is_witnessed or is_dated)
            silences[name] = Silence(seconds, is_long)
            if is_long and watched_s < WATCH_S:
                self.doubtful.append(seconds)
        return silences
