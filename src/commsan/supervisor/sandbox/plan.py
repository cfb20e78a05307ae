"""What the keeper tells the supervisor, and the supervisor the job's first process."""

from collections.abc import Collection
from typing import NamedTuple

FILES, NETWORK = "files", "network"
_HARMS = {FILES: "changing your files", NETWORK: "reaching the network"}


class Prepared(NamedTuple):
    missing: dict[str, str]  # the kernel's refusal, for FILES and for NETWORK
    namespaces: list[str]  # in the order in which they are joined
    store: str = ""
    root: str = ""


def harms(missing: Collection[str]) -> str:
    return " or ".join(harm for what, harm in _HARMS.items() if what in missing)
