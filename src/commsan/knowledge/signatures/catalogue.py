"""All built-in signatures. To add one, add an entry to the TOML file for its subject."""

from commsan.knowledge.signatures.tables import signatures_of

# Where two signatures match a line equally well, the earlier one wins.
SUBJECTS = (
    "device_memory",
    "device_faults",
    "device_hardware",
    "xids",
    "device_setup",
    "device_software",
    "device_peers",
    "ascend_devices",
    "ascend_hccl",
    "intel",
    "nvshmem",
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
    "torchfrtrace",
    "ray",
    "torchft",
    "backends",
    "settings",
    "numbers",
    "processes",
    "exceptions",
    "symptoms",
    "nccl2",
    "dump_signal",
    "symptoms_generic",
)
SIGNATURES = tuple(signature for subject in SUBJECTS for signature in signatures_of(subject))
