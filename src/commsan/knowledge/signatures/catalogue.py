"""Loads the signatures. To add one, add an entry to the TOML file for its subject."""

from pathlib import Path
from typing import Any

import msgspec
import rtoml

from commsan.knowledge.signatures.xids import xid_entries
from commsan.model.log_signature import Signature

# Where two signatures match a line equally well, the earlier one wins.
SUBJECTS = (
    "device_memory",
    "device_faults",
    "device_hardware",
    "xids",
    "device_setup",
    "device_software",
    "device_peers",
    "host_memory",
    "host_limits",
    "network_sockets",
    "network_rdma",
    "network_plugins",
    "rendezvous",
    "rendezvous_environment",
    "rendezvous_launchers",
    "mismatches",
    "mismatches_frameworks",
    "backends",
    "settings",
    "numbers",
    "processes",
    "exceptions",
    "symptoms",
    "nccl2",
    "dump_signal",
    "symptoms_generic",
    "exits",
    "fallbacks",
)


def read_table(name: str) -> dict[str, Any]:
    """Parse a file of this folder. Most commands read them all, and tomllib is 9 times slower."""
    return rtoml.load(Path(__file__).with_name(f"{name}.toml"))


def _load(subject: str) -> list[Signature]:
    document = read_table(subject)
    entries = list(xid_entries(document)) if subject == "xids" else document["signature"]
    for entry in entries:
        fixes = entry.get("fix", ())
        entry["fix"] = [REMEDIES[fix[1:]] if fix.startswith("@") else fix for fix in fixes]
    return msgspec.convert(entries, list[Signature])


REMEDIES: dict[str, str] = read_table("remedies")
_ALL = [signature for subject in SUBJECTS for signature in _load(subject)]
SIGNATURES = tuple(signature for signature in _ALL if signature.literals)
NAMED = {signature.name: signature for signature in _ALL if signature.name}
