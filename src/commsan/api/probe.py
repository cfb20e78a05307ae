"""Test the fabric and the devices, on every rank of a job."""

import functools
import os
import socket

from msgspec.structs import replace

from commsan.analysis.probe.plan import plan
from commsan.analysis.probe.rendezvous import explain_rendezvous_error
from commsan.analysis.probe.report import explain_results, with_probe_action
from commsan.collect.fabric.launch import read_launch
from commsan.collect.fabric.session import take_part
from commsan.knowledge.masking import without_secrets
from commsan.model.errors import InputError
from commsan.model.probe import Backend, Launch, RendezvousError
from commsan.model.report import Report
from commsan.readers.config import ConfigSource, use_config

TIMEOUT_S = 60
ROUNDS = 15
_LONGEST_S = 3600


def probe(
    *,
    backend: Backend | None = None,
    timeout: float = TIMEOUT_S,
    rounds: int = ROUNDS,
    config: ConfigSource = None,
) -> Report | None:
    """Test the job's devices and links. Call it on every rank, before `init_process_group`.

    Rank 0 gets the report and the others get None, unless they cannot reach rank 0: then each
    gets a report that says so. `backend` defaults to NCCL where there are GPUs. `timeout` is the
    seconds allowed for each step, and `rounds` the most partners that a node is tested with.
    `config` is the file with the site's signatures, by default the nearest commsan.toml.
    Raises `InputError` where an argument or that file is wrong, or torch cannot be imported.
    """
    if backend not in (None, "nccl", "gloo"):
        raise InputError(f"backend: {backend!r} is neither 'nccl' nor 'gloo'")
    if not 1 <= timeout <= _LONGEST_S:
        raise InputError(f"timeout: {timeout:g} is not between 1 and {_LONGEST_S} seconds")
    if rounds < 1:
        raise InputError(f"rounds: {rounds} is less than 1")
    use_config(config)
    launch = Launch()
    try:
        launch = read_launch(os.environ)
        results = take_part(launch, functools.partial(plan, rounds=rounds), backend, timeout)
    except RendezvousError as error:
        report = explain_rendezvous_error(error, launch, socket.gethostname(), timeout)
    else:
        if results is None:
            return None
        report = explain_results(results)
    return without_secrets(with_probe_action(replace(report, command="probe")))
