"""Lays out the wait-for graph: a box for each set of similar ranks, with the root first."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from commsan.model.report import Wait
from commsan.render.html.standings import Standing

WIDTH, HEIGHT, GAP_X, GAP_Y = 222, 104, 52, 16
_MAX_COLUMNS, _MAX_ROWS, _MAX_WAITS = 12, 6, 128


class Node(NamedTuple):
    """One box: ranks with the same role and the same waits."""

    ranks: list[int]
    role: Standing
    waits: list[Wait]
    x: int
    y: int


class Graph(NamedTuple):
    """The boxes and arrows that fit on the page, and how many ranks did not."""

    nodes: list[Node]
    arrows: list[str]  # SVG paths, from the waiting to the awaited
    width: int
    height: int
    hidden_ranks: int


class _NodeKey(NamedTuple):
    """What ranks must have in common to share a box. The numbers index the report's waits."""

    role: Standing
    waits_in: tuple[int, ...]
    blocks: tuple[int, ...]  # set only for ranks that wait for nobody


def wait_graph(waits: Sequence[Wait], roles: Mapping[int, Standing]) -> Graph | None:
    members = _similar_ranks(waits[:_MAX_WAITS], roles)
    if not members:
        return None
    key_of = {rank: key for key, ranks in members.items() for rank in ranks}
    targets = [{key_of[rank] for rank in wait.blockers} for wait in waits[:_MAX_WAITS]]
    awaited = {key: {to for i in key.waits_in for to in targets[i]} - {key} for key in members}
    columns = [column[:_MAX_ROWS] for column in _columns(awaited)[:_MAX_COLUMNS]]
    tallest = max(map(len, columns))
    has_cycle = any(awaited[key] & set(columns[0]) for key in columns[0])
    margin = GAP_X if has_cycle else 0
    nodes = {
        key: Node(
            ranks=members[key],
            role=key.role,
            waits=[waits[index] for index in key.waits_in],
            x=margin + column_index * (WIDTH + GAP_X),
            y=(2 * row_index + tallest - len(column)) * (HEIGHT + GAP_Y) // 2,
        )
        for column_index, column in enumerate(columns)
        for row_index, key in enumerate(column)
    }
    return Graph(
        nodes=list(nodes.values()),
        arrows=[_arrow(nodes[a], nodes[b]) for a in nodes for b in nodes if b in awaited[a]],
        width=margin + len(columns) * (WIDTH + GAP_X) - GAP_X,
        height=tallest * (HEIGHT + GAP_Y) - GAP_Y,
        hidden_ranks=len(key_of) - sum(len(node.ranks) for node in nodes.values()),
    )


def _similar_ranks(
    waits: Sequence[Wait], roles: Mapping[int, Standing]
) -> dict[_NodeKey, list[int]]:
    waiting: dict[int, list[int]] = {}
    blocking: dict[int, list[int]] = {}
    for index, wait in enumerate(waits):
        for ranks, found in ((wait.waiters, waiting), (wait.blockers, blocking)):
            for rank in ranks:
                found.setdefault(rank, []).append(index)
    members: dict[_NodeKey, list[int]] = {}
    for rank in sorted({*waiting, *blocking}, key=lambda r: (roles.get(r) != "culprit", r)):
        if rank in waiting:
            key = _NodeKey(roles.get(rank, "waiting"), tuple(waiting[rank]), ())
        else:
            key = _NodeKey(roles.get(rank, "unknown"), (), tuple(blocking[rank]))
        members.setdefault(key, []).append(rank)
    return members


def _columns(awaited: Mapping[_NodeKey, set[_NodeKey]]) -> list[list[_NodeKey]]:
    """Place each box one column after the nearest that it waits for."""
    columns: list[list[_NodeKey]] = []
    left = list(awaited)
    while left:
        roots = [key for key in left if key.role == "culprit" or not awaited[key]]
        layer, depth = roots or _cycle(left[0], awaited), 0
        while layer:
            if depth == len(columns):
                columns.append([])
            columns[depth] += layer
            left = [key for key in left if key not in layer]
            # In the order of what they wait for, so that few arrows cross.
            behind = (key for ahead in layer for key in left if ahead in awaited[key])
            layer, depth = list(dict.fromkeys(behind)), depth + 1
    return columns


def _cycle(start: _NodeKey, awaited: Mapping[_NodeKey, set[_NodeKey]]) -> list[_NodeKey]:
    """Follow waits until one repeats. Every box that is still unplaced waits for another."""
    path = [start]
    while (following := min(awaited[path[-1]])) not in path:
        path.append(following)
    return path[path.index(following) :]


def _arrow(source: Node, target: Node) -> str:
    start, end = source.y + HEIGHT // 2, target.y + HEIGHT // 2
    if target.x < source.x:
        left, right = target.x + WIDTH + 3, source.x
        return f"M{right} {start}C{right - 28} {start} {left + 28} {end} {left} {end}"
    # Arrows that lead away from the root start lower, to avoid those that lead towards it.
    start += 24
    if target.x > source.x:
        left, right, end = source.x + WIDTH, target.x - 3, end + 24
        return f"M{left} {start}C{left + 28} {start} {right - 28} {end} {right} {end}"
    left, end = source.x, end - 24
    bulge = left - (28 if target.y > source.y else 60)
    return f"M{left} {start}C{bulge} {start} {bulge} {end} {left - 3} {end}"
