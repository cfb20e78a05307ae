"""A user's decision to live with a finding."""

from msgspec import Struct

BY_COMMENT = "comment at "  # begins `Finding.suppressed` where a comment in the file asked for it


class Suppression(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One `[[suppress]]` table of commsan.toml. Each field that is set must match."""

    cause: str  # may hold wildcards, as in "async.*"
    reason: str
    file: str = ""  # the end of a site's path; may hold wildcards
    line: int | None = None
    function: str = ""
