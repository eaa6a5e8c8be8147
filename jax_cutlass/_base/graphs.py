"""Searches in directed graphs: what a node reaches, and a minimum cut."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, KeysView, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

_SOURCE: Hashable = "source"
_SINK: Hashable = "sink"


def reach(starts: Iterable[T], successors: Callable[[T], Iterable[T]]) -> KeysView[T]:
    """Returns the starts and all that they lead to, in an order that is the same on every run."""
    found, pending = dict[T, None](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += successors(node)
    return found.keys()


def cheapest_cut(
    inputs: Mapping[T, Sequence[T]], prices: Mapping[T, int], wanted: Collection[T]
) -> list[T]:
    """Returns the cheapest values to store, so that the wanted ones can be recomputed from them.

    Of the cuts with the least total price, this is the latest, which leaves least to recompute.
    """
    if not wanted:
        return []
    # Flow runs from the wanted values back to the sources, through an edge inside each value.
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float) -> None:
        room[start][end], room[end][start] = capacity, 0

    for value in wanted:
        connect(_SOURCE, (value, "used"), math.inf)
    for value, sources in inputs.items():
        connect((value, "used"), (value, "computed"), prices[value])
        for source in sources:
            connect((value, "computed"), (source, "used"), math.inf)
        if not sources:
            connect((value, "computed"), _SINK, math.inf)

    while _SINK in (previous := _reachable(room)):
        path, end = [], _SINK
        while end != _SOURCE:
            path.append((previous[end], end))
            end = previous[end]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return [v for v in inputs if (v, "used") in previous and (v, "computed") not in previous]


def _reachable(room: Mapping[Hashable, Mapping[Hashable, float]]) -> dict[Hashable, Hashable]:
    """Each node that more flow can reach, and the node before it on a shortest path."""
    previous: dict[Hashable, Hashable] = {_SOURCE: None}
    queue: deque[Hashable] = deque([_SOURCE])
    while queue:
        start = queue.popleft()
        for end, capacity in room[start].items():
            if capacity > 0 and end not in previous:
                previous[end] = start
                queue.append(end)
    return previous
