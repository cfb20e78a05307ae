"""What each kind of evidence can show of a job. Analysis asks this, never which kind it has."""

from typing import Literal, NamedTuple

# Each name is also the noun in a report: "rank 3 left no dump".
SourceKind = Literal["recording", "dump", "log", "RAS report", "stack"]


class Capabilities(NamedTuple):
    """The defaults are those of a source that shows only who waits and who does not."""

    # It follows a job that may still be healthy, so a wait that no rank is absent from may end.
    is_live: bool = False
    # It shows which operation holds a rank. Other sources show only which ones are unfinished.
    shows_blocking_op: bool = False
    # It shows enough of a rank's earlier calls to tell its usual order of calls.
    shows_history: bool = False
    # It shows how far each rank's device has come with an operation that all ranks issued.
    shows_device_progress: bool = False
    # It shows whether an all_gather or a reduce_scatter took a list, whose pieces may be uneven.
    shows_list_variants: bool = False
    # A rank that waits leaves a record, so one that left none is a suspect.
    silence_is_evidence: bool = False
    # Every rank's record reaches us unless the rank fails. Others are gathered from each host.
    covers_every_rank: bool = False


CAPABILITIES: dict[SourceKind, Capabilities] = {
    "recording": Capabilities(
        is_live=True,
        shows_blocking_op=True,
        shows_history=True,
        shows_list_variants=True,
        silence_is_evidence=True,
        covers_every_rank=True,
    ),
    "dump": Capabilities(shows_device_progress=True, silence_is_evidence=True),
    "log": Capabilities(silence_is_evidence=True),
    "RAS report": Capabilities(),
    "stack": Capabilities(),
}
