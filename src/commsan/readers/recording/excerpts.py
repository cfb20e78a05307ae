"""Reads only those segments of a recording that hold some steps, or its last calls."""

from commsan.model.ranges import Ranges
from commsan.model.tracks import Track
from commsan.readers.recording import stored
from commsan.readers.recording.tracks import read_tracks


def read_excerpt(
    files: stored.Files, node: str, recording: str, steps: Ranges | None, calls: int | None
) -> tuple[list[Track], bool]:
    """Return tracks that cover `steps`, or else more than the last `calls`, as far as stored.

    With them comes whether they go on to the recording's end.
    """
    segments = stored.segments_of(files(node), recording)
    if steps:
        # A step lasts from the end of the one before, and its calls may end in the next.
        openings = list(enumerate(map(stored.opening_step, segments)))
        start = max((at for at, step in openings if 0 < step < steps.first - 1), default=0)
        stop = min((at for at, step in openings if step > steps.last + 1), default=len(segments))
        return read_tracks(segments[start:stop], steps.first), stop == len(segments)
    count = len(segments) if calls is None else 1
    while True:
        tracks = read_tracks(segments[-count:])
        if count >= len(segments) or sum(len(each.calls) for each in tracks) > (calls or 0):
            return tracks, True
        count *= 2
