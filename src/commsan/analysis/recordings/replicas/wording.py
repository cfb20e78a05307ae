"""The finding for copies that differ."""

from collections.abc import Iterator
from typing import NamedTuple

from commsan.analysis.describe import distinct_sites, hosts_of
from commsan.analysis.recordings.replicas import divergence as why
from commsan.analysis.recordings.replicas.divergence import Divergence
from commsan.analysis.vote import lead_of
from commsan.model import copy_kinds
from commsan.model.finding import Certainty, Finding, Severity, Side, Site
from commsan.model.frames import sites_of
from commsan.model.ops import World
from commsan.model.ranks import name_ranks
from commsan.model.words import counted


class _Wording(NamedTuple):
    because: str
    fix: str


_BY_REASON = {
    why.INITIAL: _Wording(
        "their initial values differ",
        "Load a checkpoint, or initialise the weights, in the same way on every rank. Whatever "
        "only one rank does to them must be followed by a broadcast.",
    ),
    why.LEARNING_RATE: _Wording(
        "their learning rates differ",
        "Give every rank the same learning rate: step and restore the scheduler on all of them, "
        "and feed it only values that they share, such as a loss that has been all-reduced.",
    ),
    why.LOSS_SCALE: _Wording(
        "their loss scales differ",
        "Give every rank's GradScaler the same scale: restore its state and call update() on "
        "all of them. Each rank divides the shared gradients by its own.",
    ),
    why.SKIPPED: _Wording(
        "they have taken different numbers of optimizer steps",
        "Step the optimizer on every rank or on none. To skip a bad batch, all_reduce the flag "
        "that decides it.",
    ),
    why.STATE: _Wording(
        "their optimizers' states differ",
        "Load or reset the optimizer's state on every rank.",
    ),
    why.GRADIENTS: _Wording(
        "they step with different gradients",
        "Reduce this parameter's gradient among these ranks, and after that change it only in "
        "the same way on all of them: clip or scale it by values that they share.",
    ),
    why.WRITTEN: _Wording(
        "it changed although they stepped alike",
        "Look for code that writes to the weights on only some ranks, or with a rank's own data "
        "or random numbers. Run it alike on all, or broadcast the result.",
    ),
    "": _Wording(
        "",
        "Look for whatever ran on only some ranks in those steps, such as loading weights, and "
        "for changes to weights or gradients that depend on a rank's own data.",
    ),
}
_BY_KIND = {
    copy_kinds.ADDED: _Wording(
        "it was added or replaced after DDP was made",
        "Make all parameters before you wrap the model in DDP, or wrap it again.",
    ),
    copy_kinds.OUTSIDE: _Wording(
        "the optimizer holds it, but it is outside the module that DDP wraps",
        "Move it into the wrapped module, or all_reduce its gradient. If each rank is meant to "
        "have values of its own, nothing is wrong.",
    ),
}
_AT_END = _Wording(
    "",
    "If only some ranks load or average weights once training is over, nothing is wrong. "
    "Otherwise, look at what they did in the last steps.",
)
_ACROSS_TENSOR_PARALLEL = (
    "Treat a parameter that is not split in the same way on all tensor-parallel ranks: clip its "
    "gradient on each, and under sequence parallelism sum it over the group."
)
_TENSOR_PARALLEL = (copy_kinds.TENSOR_PARALLEL, copy_kinds.UNMARKED)


def divergence_finding(world: World, found: Divergence, ranks: tuple[int, ...]) -> Finding | None:
    """Return None where the difference is what the job's own communication hook may intend."""
    kind, reason = found.compared.kind, found.reason
    is_told = reason.is_setting or reason.name in (why.INITIAL, why.SKIPPED, why.STATE)
    if kind == copy_kinds.HOOKED_DDP and not is_told:
        return None
    because, fix = _wording(found)
    is_across_tensors = kind in _TENSOR_PARALLEL
    fixes = [fix]
    if is_across_tensors and reason.name in (why.GRADIENTS, ""):
        fixes.insert(0, _ACROSS_TENSOR_PARALLEL)
    severity, certainty = _grades(found, is_told)
    name = found.check.names[found.places[0]]
    members = {rank for party in found.compared.parties for rank in party}
    who = name_ranks(members)
    what = f"{name} differs between {'tensor-parallel ' * is_across_tensors}{who}"
    if lead_of(found.compared.parties) or not members.issubset(ranks):
        what = f"{name} on {name_ranks(ranks)} differs from the other ranks' copies"
    when = f" from step {found.step:,}" if reason.step else f" by step {found.step:,}"
    if reason.name == why.INITIAL or not found.step:
        when = ""
    elif found.check.is_at_end and not reason.step:
        when = " at the end of the job"
    return Finding(
        cause="replica.diverged",
        severity=severity,
        certainty=certainty,
        summary=f"{what}{when}{': ' * bool(because)}{because}",
        context=tuple(_context(found)),
        ranks=ranks,
        hosts=hosts_of(world, ranks),
        sides=tuple(_sides(found)),
        sites=_sites(found),
        fix=tuple(fixes),
        attempt=world.attempt,
        step=found.step or None,
    )


def _wording(found: Divergence) -> _Wording:
    name = found.reason.name
    if found.compared.kind in _BY_KIND:
        return _BY_KIND[found.compared.kind]
    if found.check.is_at_end and not name:
        return _AT_END
    setting = _Wording(f"their optimizers' {name} differs", f"Give every rank the same {name}.")
    return _BY_REASON.get(name, setting)


def _grades(found: Divergence, is_told: bool) -> tuple[Severity, Certainty]:
    kind = found.compared.kind
    if found.check.is_at_end and not (found.reason.step or found.reason.name == why.SKIPPED):
        # Loading the best or the averaged weights changes nearly all, and is often left to rank 0.
        is_hinted = found.reason.is_setting or 2 * len(found.places) < len(found.check.names)
        return "warning" if is_hinted else "note", "possible"
    if kind == copy_kinds.OUTSIDE:
        return "warning", "possible"
    return "error", "proven" if is_told and kind == copy_kinds.DDP else "likely"


def _context(found: Divergence) -> Iterator[str]:
    check = found.check
    count = f"{len(found.places):,} of the {counted(len(check.names), 'parameter')} compared"
    text = f"{count} {'differs' if len(found.places) == 1 else 'differ'}"
    if found.equal_step and not found.reason.step:
        text += f"; all were equal before the update of step {found.equal_step:,}"
    yield text
    if found.compared.has_healed:
        yield f"the copies were equal again by step {found.compared.mark.step:,}"
    if found.compared.kind in _TENSOR_PARALLEL and found.reason.name != why.INITIAL:
        yield "if the norms agree in nearly all digits, nondeterministic kernels may be the reason"


def _sides(found: Divergence) -> Iterator[Side]:
    reason = found.reason
    label = {why.LEARNING_RATE: "learning rate", why.SKIPPED: "optimizer steps"}
    for party in found.compared.parties:
        if check := found.checks.get(party[0]):
            value, shown = check.values[found.places[0]], reason.values.get(party[0])
            norm = f"norm {value[1]:.8g}" if value else ""
            action = f"{label.get(reason.name, reason.name)} {shown}" if shown else ""
            yield Side(ranks=tuple(party), action=action or norm, payload=norm if action else "")


def _sites(found: Divergence) -> tuple[Site, ...]:
    sites: list[Site] = []
    for checks in (found.last_equal or {}, found.checks):
        for rank, check in checks.items():
            for update in check.optimizers.values() if not check.is_at_end else ():
                sites += sites_of(update.frames, rank, "the optimizer steps here")
    for rank, check in found.checks.items():
        sites += sites_of(check.frames, rank, "compared here") if not sites else ()
    return distinct_sites(sites)[:3]
