"""Deal patients into splits and folds, so that each has its share of every centre and label."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_Sorted = tuple[str, ...]

_FEWEST = 3  # patients, for a label to be balanced by itself


class Strata(NamedTuple):
    """A patient is balanced against those of the same centres and labels, of either, and against all."""

    both: tuple[_Sorted, _Sorted]
    centres: Hashable
    labels: Hashable
    everyone: Hashable = None


def stratified(patients: Iterable[tuple[Iterable[str], Iterable[str]]]) -> list[Strata]:
    """From each patient's centres and labels. Labels too rare to be shared out count as none."""
    pairs = [(tuple(sorted(set(centres))), tuple(sorted(set(labels)))) for centres, labels in patients]
    sizes = Counter(labels for _, labels in pairs)
    pooled = ((centres, labels if sizes[labels] >= _FEWEST else ()) for centres, labels in pairs)
    return [Strata((centres, labels), (centres, None), (None, labels)) for centres, labels in pooled]


def deal_in_proportion(
    patients: Sequence[Strata], placed: Sequence[T | None], shares: Mapping[T, float]
) -> list[T]:
    """Give each patient without a part, in turn, the one that is furthest below its share of their strata.

    One that is owed a patient of these labels and has none comes first, as it could score no model on them,
    unless there are more labels than it has room for. One that is full comes last.
    """
    sizes = Counter(stratum for strata in patients for stratum in strata)
    labels = len({strata.labels for strata in patients})
    tally = Counter((s, part) for strata, part in zip(patients, placed, strict=True) for s in strata)

    def neediest(strata: Strata) -> T:
        total = sum(1 + sum(tally[stratum, part] for part in shares) for stratum in strata)

        def need(part: T) -> tuple[bool, bool, float]:
            share, room = shares[part], math.ceil(shares[part] * len(patients))
            is_owed = (
                share * sizes[strata.labels] >= 0.5 and labels <= room and not tally[strata.labels, part]
            )
            held = sum(tally[stratum, part] for stratum in strata)
            return is_owed, tally[strata.everyone, part] < room, share * total - held

        chosen = max((part for part in shares if shares[part]), key=need)
        tally.update((stratum, chosen) for stratum in strata)
        return chosen

    return [neediest(s) if part is None else part for s, part in zip(patients, placed, strict=True)]


def deal_evenly(units: Sequence[Sequence[Strata]], placed: Sequence[int | None], folds: int) -> list[int]:
    """Give each unit of patients without a fold, largest first, the one that has the fewest like them."""
    counts = [Counter(stratum for strata in unit for stratum in strata) for unit in units]
    tallies: list[Counter[Hashable]] = [Counter() for _ in range(folds)]
    dealt = {}
    for unit in sorted(range(len(units)), key=lambda unit: (placed[unit] is None, -len(units[unit]))):
        if (fold := placed[unit]) is None:
            likeness = [sum(n * tally[stratum] for stratum, n in counts[unit].items()) for tally in tallies]
            fold = likeness.index(min(likeness))
        tallies[fold].update(counts[unit])
        dealt[unit] = fold
    return [dealt[unit] for unit in range(len(units))]
