"""Events as findings: who is at fault, the lines that show it, and what followed."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from commsan.analysis.describe import distinct, shortened, sites_in
from commsan.analysis.exception_fixes import Spread, exception_fixes
from commsan.analysis.logs.unrecovered import is_generic
from commsan.analysis.vote import minority, parties_by
from commsan.knowledge.versions import in_range
from commsan.model.finding import Certainty, Fallout, Finding, Site
from commsan.model.log_signature import LOST, SYMPTOMS, TIMEOUT, Advice
from commsan.model.logs import LogEvent, LoggedAttempt
from commsan.model.ranks import name_process, name_ranks

# Messages that can mean one thing only, and that no other rank's failure brings about.
_SELF_EVIDENT = ("process.device-oom", "device.duplicate", "rendezvous.port-in-use")
# Every rank raises a distributed checkpoint's error, which lists the ranks that had it.
_CHECKPOINT_RANKS = re.compile(r"CheckpointException ranks:dict_keys\(\[(\d+(?:, \d+)*)\]")
_SUBJECT = "{who} "
_MAX_QUOTES, _MAX_FALLOUT = 3, 4


def ranks_of(events: Sequence[LogEvent]) -> tuple[int, ...]:
    return tuple(sorted({e.origin.rank for e in events if e.origin.rank is not None}))


def alike(root: LogEvent, events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the events that show the same fault as the root, which comes first."""
    signature = root.signature
    same = [e for e in events if e is not root and e.signature.cause == signature.cause]
    if signature.cause == "process.exception":
        same = [e for e in same if e.signature is signature]
        if is_generic(root):
            same = [e for e in same if e.fields.get("type") == root.fields.get("type")]
    elif signature.cause.startswith("process.") or signature.cause == "error.unexplained":
        same = [e for e in same if e.signature.aftermath == signature.aftermath]
        if signature.aftermath:
            same = [e for e in same if "first" in e.fields and e.signature is signature]
    elif signature.cause == "device.hardware" and root.origin.host and not signature.broad:
        # An error that costs another host one process is no reason to exclude that host too.
        same = [e for e in same if not e.signature.broad or e.origin.host == root.origin.host]
    elif signature.role == "link" and not signature.broad:
        same = [e for e in same if e.signature is signature]
    return [root, *same]


def describe(
    same: Sequence[LogEvent],
    others: Sequence[LogEvent],
    versions: Mapping[str, str],
    attempt: LoggedAttempt | None = None,
) -> Finding:
    """Return the error that `same` show, with `others` folded under it.

    With `attempt`, the fix for an exception can say that every rank raised it, or that others
    waited, and on which hosts.
    """
    root, signature = same[0], same[0].signature
    in_subgroup = _counts_within_group(root, others)
    reporters = _outvoted(same) or same
    exit_status = "code" in root.fields
    blameless = signature.shared or (signature.cause in SYMPTOMS and not exit_status)
    blamed = [] if blameless and reporters is same else list(reporters)
    if blamed and not ranks_of(blamed) and not exit_status:
        blamed += _only_exit(others) or _exit_after(same, others)
    if failed := _CHECKPOINT_RANKS.search(" ".join(e.text for e in (*same[:4], *others[:8]))):
        named = {int(rank[:7]) for rank in failed[1].split(",")}
        blamed = [event for event in blamed if event.origin.rank in named] or blamed
    ranks = _listed(root) or _outnumbered(root) or ranks_of(blamed)
    if in_subgroup:
        ranks, blamed = (), []
    if signature.cause == "device.hardware" and len({e.origin.host for e in blamed}) > 2:
        # One broken GPU shows on every host that shares its NVLink domain.
        blamed = [e for e in blamed if e.origin.host == root.origin.host]
        ranks = ranks_of(blamed)
    aborted = [e for e in others if e.fields.get("signal") == "SIGABRT" and "what()" in root.text]
    fields = _fields(root, blamed or [*same, *_only_exit(aborted)])
    if in_subgroup:
        fields["culprits"] += " of a subgroup"
    advice = [each.text for each in signature.advice if _applies(each, versions)]
    summary, quotes = signature.summary.format_map(fields), _quotes(same, others)
    fixes = tuple(text.format_map(fields) for text in signature.fix)
    if is_generic(root) and not fixes:
        spread = _spread(same, others, attempt)
        fixes = exception_fixes([e.text for e in quotes], root.frames, spread, summary)
    return Finding(
        cause=signature.cause,
        severity="error",
        certainty=_certainty(same, others, ranks),
        summary=summary,
        ranks=ranks,
        hosts=distinct(e.origin.host for e in blamed if e.origin.host) or _failed_nodes(same),
        gpus=distinct(f"{e.origin.host}:{e.origin.gpu}" for e in blamed if _has_gpu(e)),
        pods=distinct(e.origin.pod for e in blamed if e.origin.pod),
        sites=_sites([*reporters, *(e for e in others if _shares_traceback(e, root))]),
        evidence=tuple(e.evidence() for e in quotes),
        fix=(*fixes, *advice),
        fallout=fallout(others, set(ranks)),
        attempt=root.attempt,
        context=(*filter(None, [root.fields.get("place")]), *_context(root, blamed)),
    )


def fallout(events: Sequence[LogEvent], culprits: set[int]) -> tuple[Fallout, ...]:
    """Return one line for each kind of consequence, and each rank under the first that it had."""
    kinds: dict[str, list[LogEvent]] = defaultdict(list)
    for event in sorted(events, key=lambda e: (e.signature.aftermath, e.signature.broad)):
        # A launcher's exit status matters only where the process said nothing itself.
        if event.signature.summary.startswith(_SUBJECT) or not event.signature.aftermath:
            kinds[event.fields.get("signal") or event.signature.cause].append(event)
    told, lines = set(culprits), list[Fallout]()
    for kind in kinds.values():
        first = kind[0]
        ranks = tuple(rank for rank in ranks_of(kind) if rank not in told)
        if not ranks and (first.signature.aftermath or ranks_of(kind)):
            continue
        told.update(ranks)
        lines.append(_fallout_line(kind, ranks))
    return tuple(lines[:_MAX_FALLOUT])


def _fallout_line(events: Sequence[LogEvent], ranks: tuple[int, ...]) -> Fallout:
    """A report prints a fallout's ranks before its summary, which then needs no subject."""
    signature, fields = events[0].signature, _fields(events[0], events[:1])
    if not (ranks and signature.summary.startswith(_SUBJECT)):
        return Fallout(summary=signature.summary.format_map(fields | {"who": _who(events)}))
    predicate = (signature.brief or signature.summary).removeprefix(_SUBJECT).format_map(fields)
    if len(ranks) > 1 and signature.plural_verb:
        predicate = f"{signature.plural_verb} {predicate.partition(' ')[2]}"
    return Fallout(summary=predicate, ranks=ranks)


def _fields(root: LogEvent, reporters: Sequence[LogEvent]) -> dict[str, str]:
    fields: dict[str, str] = defaultdict(lambda: "?", root.fields)
    message = shortened(root.fields.get("message", ""))
    name = root.fields.get("type", "")
    if is_generic(root):
        fields["error"] = f"{name}: {message}" if message else name
    fields["who"] = _who(reporters)
    if listed := _listed(root):
        fields["culprits"] = name_ranks(listed)
    if len(ranks_of(reporters)) > 1 and root.signature.plural_verb:
        fields["who"] = f"each of {fields['who']}"
    return fields


def _who(events: Sequence[LogEvent]) -> str:
    if ranks := ranks_of(events):
        return name_ranks(ranks)
    origin = next((e.origin for e in events if e.origin.local is not None), events[0].origin)
    where = origin.pod or origin.host
    in_group = {int(e.fields["group_rank"][:7]) for e in events if "group_rank" in e.fields}
    if in_group and origin.local is None:
        return f"{name_ranks(in_group)} of a group" + (f" on {where}" if where else "")
    if origin.local is None and origin.task is not None and not where:
        return f"a process of task {origin.task}"
    return name_process(where=where, local_rank=origin.local, pid=origin.pid)


def _spread(
    same: Sequence[LogEvent], others: Sequence[LogEvent], attempt: LoggedAttempt | None
) -> Spread:
    raised = set(ranks_of(same))
    if attempt is None:
        return Spread(raised)
    waiting = [
        e for e in others if e.signature.cause in (TIMEOUT, LOST) and not e.signature.aftermath
    ]
    return Spread(raised, set(ranks_of(waiting)) - raised, attempt.size, attempt.hosts)


def _counts_within_group(event: LogEvent, others: Sequence[LogEvent]) -> bool:
    """A rank that calls itself by another number lists its culprits by the same count.

    A desync report does not say whose it is, so any such rank casts doubt on it.
    """
    printers = [event] if "group_rank" in event.fields else others
    return "culprits" in event.fields and any(
        e.origin.rank is not None and e.fields["group_rank"] != str(e.origin.rank)
        for e in printers
        if "group_rank" in e.fields
    )


def _listed(event: LogEvent) -> tuple[int, ...]:
    text = event.fields.get("culprits", "").replace(",", " ")
    return tuple(sorted({int(number[:7]) for number in text.split()}))


def _outnumbered(event: LogEvent) -> tuple[int, ...]:
    """Return the minority, where one line says which ranks agree with each other."""
    parties = [party.split() for party in event.fields.get("parties", "").split("|")]
    return tuple(sorted(int(rank[:7]) for rank in minority(sorted(parties, key=len))))


def _outvoted(events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the minority, where ranks each say what they themselves did."""
    voters = {e.origin.rank: e for e in events if "own" in e.fields and e.origin.rank is not None}
    parties = parties_by(voters.values(), lambda event: event.fields["own"])
    outvoted = ranks_of(minority(parties))
    return [event for rank, event in voters.items() if rank in outvoted]


def _only_exit(events: Sequence[LogEvent]) -> list[LogEvent]:
    """An error with no label belongs to the process that failed, if only one did."""
    exits = [e for e in events if "code" in e.fields and e.signature.cause != "process.terminated"]
    workers = [e for e in exits if e.origin.local is not None or e.origin.rank is not None]
    processes = {(e.origin.rank, e.origin.local) for e in workers}
    return workers[-1:] if len(processes) == 1 else []


def _exit_after(same: Sequence[LogEvent], others: Sequence[LogEvent]) -> list[LogEvent]:
    """A lone traceback with no label is of the rank that torchrun reports right after it."""
    root = same[0]
    if len(same) > 1 or not root.chain:
        return []
    later = [
        e for e in others if (e.file, e.section) == (root.file, root.section) and e.line > root.line
    ]
    first = min(later, key=lambda event: event.line, default=None)
    is_its_exit = first and first.fields.get("first") == "agent" and not first.fields["signal"]
    return [first] if first and is_its_exit and first.origin.task == root.origin.task else []


def _failed_nodes(events: Sequence[LogEvent]) -> tuple[str, ...]:
    return distinct(
        e.fields["node"]
        for e in events
        if "node" in e.fields and e.signature.name == "node-failure"
    )


def _has_gpu(event: LogEvent) -> bool:
    cause = event.signature.cause
    on_device = cause.startswith("device.") or cause == "process.device-oom"
    return on_device and bool(event.origin.host and event.origin.gpu)


def _shares_traceback(event: LogEvent, root: LogEvent) -> bool:
    ranked = root.origin.rank is not None and event.origin.rank == root.origin.rank
    return ranked and not root.frames and event.signature.cause == "error.unexplained"


def _sites(events: Sequence[LogEvent]) -> tuple[Site, ...]:
    stacks = {event.frames: event.origin.rank for event in reversed(events) if event.frames}
    return sites_in(list(stacks.items())[::-1][:8])


def _quotes(same: Sequence[LogEvent], others: Sequence[LogEvent]) -> list[LogEvent]:
    root = same[0]
    chained = [e for e in others if e.chain and (e.chain, e.file) == (root.chain, root.file)]
    telling = "type" if root.signature.cause == "process.exception" else "own"
    kinds = {(e.signature, e.fields.get(telling)): e for e in reversed([*same, *chained[-1:]])}
    quotes = [root, *(e for e in reversed(kinds.values()) if e is not root)]
    if root.signature.role in ("suspect", "stall"):
        quotes[1:] = others[:1] or quotes[1:]
    return quotes[:_MAX_QUOTES]


def _certainty(
    same: Sequence[LogEvent], others: Sequence[LogEvent], ranks: Sequence[int]
) -> Certainty:
    root, signature = same[0], same[0].signature
    if signature.role in ("suspect", "stall", "symptom"):
        return "possible"
    rivals = any(e.signature.role == "cause" and not e.signature.aftermath for e in others)
    sure = signature.cause in _SELF_EVIDENT and root.disposition == "fatal" and len(ranks) < 2
    return "proven" if sure and not rivals and not root.origin.assumed else "likely"


def _context(root: LogEvent, blamed: Sequence[LogEvent]) -> tuple[str, ...]:
    origin = next((e.origin for e in blamed if e.origin.rank is not None), None)
    if origin and origin.assumed:
        if origin.task == origin.rank:
            return ("the launcher's task number is taken as the rank: nothing here confirms it",)
        return ("the rank is taken from the worker's or the file's name",)
    notes = []
    if root.signature.cause in SYMPTOMS and "code" not in root.fields:
        notes.append("the log shows this symptom, and not its cause")
    if "group_rank" in root.fields and root.origin.rank is None and root.origin.local is None:
        notes.append("torch counts that rank within its group: the log does not give a global rank")
    return tuple(notes)


def _applies(advice: Advice, versions: Mapping[str, str]) -> bool:
    return in_range(versions.get(advice.package, ""), before=advice.before)
