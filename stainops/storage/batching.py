"""Many requests at once, and many byte ranges in few requests."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stainops.storage.backend import CONNECTIONS

T = TypeVar("T")
R = TypeVar("R")

_GAP = 16 << 10  # bytes between two ranges that cost less to fetch than a second request
_LIMIT = 16 << 20


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that mostly waits on storage, keeping the order."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, items))


def merged(ranges: Sequence[tuple[int, int]]) -> tuple[list[list[int]], list[tuple[int, slice]]]:
    """The [start, stop] spans to fetch, and for each range, which span holds it and where."""
    spans: list[list[int]] = []
    cuts = {}
    for start, stop in sorted(set(ranges)):
        if not spans or start - spans[-1][1] > _GAP or stop - spans[-1][0] > _LIMIT:
            spans.append([start, stop])
        spans[-1][1] = max(spans[-1][1], stop)
        cuts[start, stop] = len(spans) - 1, slice(start - spans[-1][0], stop - spans[-1][0])
    return spans, [cuts[wanted] for wanted in ranges]
