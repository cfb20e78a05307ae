"""Findings from what single ranks saw of their own buffers, losses and samplers."""

from collections.abc import Callable
from typing import NamedTuple

from commsan.analysis.describe import distinct_sites, hosts_of, location, members_of
from commsan.analysis.grouping import grouped_by
from commsan.analysis.recordings.worlds import RecordedWorld
from commsan.model.finding import Certainty, Finding, Severity, Site
from commsan.model.frames import USER, owner, sites_of, user_frames
from commsan.model.misuses import Layout, Misuse, MisuseKind
from commsan.model.ops import World
from commsan.model.ranks import name_ranks


class _Wording(NamedTuple):
    summary: str
    consequence: str
    fix: str
    certainty: Certainty = "likely"


class _Case(NamedTuple):
    """A misuse, with the names that its wording needs."""

    misuse: Misuse
    call: str
    backend: str
    members: int


def misuse_findings(recorded: RecordedWorld, world: World) -> list[Finding]:
    """Return one finding for each cause and line, however many ranks and steps repeat it."""
    seen = [(rank, each) for rank, s in sorted(recorded.ranks.items()) for each in s.misuses]
    seen = [pair for pair in seen if _is_whole(pair[1])]
    alike = grouped_by(seen, lambda pair: (_KINDS[pair[1].kind][0], _line(pair[1])))
    return [_finding(world, sightings) for sightings in alike.values()]


def _is_whole(misuse: Misuse) -> bool:
    """A damaged record may lack the tensors that its wording describes."""
    return len(misuse.layouts) >= {"gaps": 1, "expanded": 1, "order": 2}.get(misuse.kind, 0)


def _line(misuse: Misuse) -> object:
    return next(((site.file, site.line) for site in _sites(misuse, 0)), None)


def _finding(world: World, sightings: list[tuple[int, Misuse]]) -> Finding:
    rank, misuse = min(sightings, key=lambda pair: (_KINDS[pair[1].kind][1], pair[1].step))
    cause, severity, word = _KINDS[misuse.kind]
    op, ranks = misuse.op, sorted({rank for rank, _ in sightings})
    call = misuse.name or (op.kind if op else "")
    members = len(members_of(world, op.group)) if op else 0
    wording = word(_Case(misuse, call, op.backend if op else "", members))
    return Finding(
        cause=cause,
        severity=severity,
        certainty=wording.certainty,
        summary=wording.summary,
        ranks=tuple(ranks),
        hosts=hosts_of(world, ranks),
        context=(
            f"on {name_ranks(ranks)}" + (f", in {location(world, op)}" if op else ""),
            wording.consequence,
        ),
        sites=_sites(misuse, rank),
        fix=(wording.fix,),
        attempt=world.attempt,
        step=(op.step if op else misuse.step) or None,
    )


def _sites(misuse: Misuse, rank: int) -> tuple[Site, ...]:
    label, other_label = _LABELS.get(misuse.kind, ("", "backward runs here"))
    own, others = (
        sites_of(misuse.frames, rank, label),
        sites_of(misuse.other_frames, rank, other_label),
    )
    if misuse.kind == "temporary":
        return distinct_sites([*others, *own])
    # The tensor is often made by the caller of a helper.
    best = user_frames(misuse.frames)[:1]
    outer = misuse.frames[misuse.frames.index(best[0]) + 1 :] if best else ()
    callers = [f for f in outer if owner(f.file) == USER and f.function != "<module>"][:1]
    called = [frame.site(rank, "called from here") for frame in callers]
    return distinct_sites([*own[:1], *others[:1], *called, *own[1:]])


def _tensor(layout: Layout) -> str:
    return f"shape {list(layout.shape)} and strides {layout.strides}"


def _gaps(case: _Case) -> _Wording:
    layout, op = case.misuse.layouts[0], case.misuse.op
    is_sent = layout.role == "input" or (op and op.kind == "send")
    is_root = op and op.kind == "broadcast" and op.peer == op.rank
    view = "an expanded view" if 0 in layout.strides else "a view with gaps"
    return _Wording(
        f"{case.call} is given {view}, which {case.backend} takes for one block of memory",
        f"The {layout.role} has {_tensor(layout)}, so other elements than its own are "
        f"{'sent' if is_sent else 'sent or overwritten' if is_root else 'used and overwritten'}.",
        "Pass `view.contiguous()` as the input."
        if is_sent
        else f"Communicate a copy and write it back: `copy = view.contiguous()`, {case.call} "
        "on `copy`, and then `view.copy_(copy)`.",
    )


def _order(case: _Case) -> _Wording:
    one, other = case.misuse.layouts[:2]
    return _Wording(
        f"the tensors of {case.call} lie in memory in different orders, so {case.backend} "
        "puts elements in the wrong places",
        f"One {one.role} has {_tensor(one)}, and one {other.role} has {_tensor(other)}.",
        "Pass `x.contiguous()` as each input, and allocate the outputs with torch.empty(shape). "
        "clone() and empty_like() keep the strides of a transposed or channels_last tensor.",
    )


def _shared(case: _Case) -> _Wording:
    is_scratch = case.misuse.kind == "scratch"
    return _Wording(
        f"{'some of ' * is_scratch}the outputs of {case.call} share memory",
        "One rank's piece overwrites another's.",
        "Make one tensor for each rank: `[torch.empty_like(x) for _ in range(world_size)]`. "
        "`[tensor] * n` lists one tensor n times.",
        "possible" if is_scratch else "likely",
    )


def _expanded(case: _Case) -> _Wording:
    return _Wording(
        f"the output of {case.call} is an expanded view, whose elements share memory",
        f"It has {_tensor(case.misuse.layouts[0])}.",
        "Allocate the output with torch.empty(shape), or use repeat() in place of expand().",
    )


def _in_place(case: _Case) -> _Wording:
    op = case.misuse.op
    own = ", or make the smaller tensor this rank's own slice of the larger one"
    return _Wording(
        f"{case.call} writes its output over its input",
        f"In that form, {case.backend} may overwrite elements before it has sent them.",
        f"Give the call an output of its own{'' if op and op.kind == 'all_to_all' else own}.",
    )


def _same_buffer(case: _Case) -> _Wording:
    return _Wording(
        "two pending receives write to the same memory",
        "One message overwrites the other before it can be read.",
        "Give each receive a buffer of its own, or use the first message before the second.",
    )


def _temporary(case: _Case) -> _Wording:
    expression, original = case.misuse.expression, case.misuse.original
    return _Wording(
        f"the result of {case.call} lands in the copy `{expression}`, which is never read",
        f"{f'`{original}` keeps' if original else 'The originals keep'} this rank's own values.",
        f"Keep the copy, as in `result = {expression}`, pass that to {case.call}, and "
        "afterwards use it or copy it back.",
    )


def _replacement(case: _Case) -> str:
    kind = case.misuse.op.kind if case.misuse.op else case.call
    name = "all_to_all_single" if case.call == "all_to_all_single" else kind
    return f"Use the result of torch.distributed.nn.functional.{name}, which has a backward."


def _identity(case: _Case) -> _Wording:
    is_averaged = case.misuse.is_averaged
    return _Wording(
        f"the loss depends on the result of {case.call}, which backward does not see",
        "Each rank's gradient lacks what the other ranks' losses owe to its value."
        + (
            ""
            if is_averaged
            else " That is right only if all ranks compute the same loss, and it counts once."
        ),
        _replacement(case) + " If the value is meant as a constant, reduce a detached copy.",
        "likely" if is_averaged else "possible",
    )


def _scaled(case: _Case) -> _Wording:
    return _Wording(
        f"the loss is summed by {case.call} and divided into a mean before backward, "
        f"so the gradients are {case.members} times too small",
        "Backward sees the division and not the sum, and DDP then averages the gradients again.",
        "Call backward() on this rank's own loss, and reduce `loss.detach().clone()` for logging.",
    )


def _cut(case: _Case) -> _Wording:
    is_gather = case.misuse.op and case.misuse.op.kind == "all_gather"
    return _Wording(
        f"the loss depends on the outputs of {case.call}, which pass no gradient to its input",
        "What computed the input learns nothing from that part of the loss.",
        _replacement(case)
        + (" Or put this rank's own tensor back: `outputs[rank] = x`." if is_gather else "")
        + " If no gradient is meant, detach the input.",
    )


def _same_order(case: _Case) -> _Wording:
    epoch = case.misuse.epoch
    why = f"its epoch stays at {epoch}" if epoch else "set_epoch() does not advance it"
    return _Wording(
        f"{case.call} shuffles two epochs in the same order, since {why}",
        "Each rank trains on the same batches again, in the same order.",
        "Call `sampler.set_epoch(epoch)` before each pass over the loader.",
    )


_KINDS: dict[MisuseKind, tuple[str, Severity, Callable[[_Case], _Wording]]] = {
    "gaps": ("buffer.layout", "error", _gaps),
    "order": ("buffer.layout", "error", _order),
    "shared": ("buffer.aliased", "error", _shared),
    "scratch": ("buffer.aliased", "warning", _shared),
    "expanded": ("buffer.aliased", "error", _expanded),
    "in_place": ("buffer.aliased", "error", _in_place),
    "same_buffer": ("buffer.aliased", "error", _same_buffer),
    "temporary": ("buffer.discarded", "warning", _temporary),
    "identity": ("autograd.not-differentiable", "warning", _identity),
    "scaled": ("autograd.not-differentiable", "warning", _scaled),
    "cut": ("autograd.not-differentiable", "warning", _cut),
    "same_order": ("input.not-reshuffled", "warning", _same_order),
}
_LABELS: dict[MisuseKind, tuple[str, str]] = {
    "same_buffer": ("", "the first is issued here"),
    "temporary": ("", "the copy is made here"),
    "same_order": ("the sampler is made here", "the loop over its loader"),
}
