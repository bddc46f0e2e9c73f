"""Which slides show the same glass, from their fingerprints, without comparing every pair.

Landmarks that share a hash propose a pair of slides. The pair holds if many landmarks look alike and one
shift, scale and turn lays them on each other.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stainops.archive.labelling import gist
from stainops.slides.fingerprint import PATTERN_BITS, landmarks

ENOUGH = 8  # landmarks that agree; by chance, no more than 4 have
ENOUGH_AGAINST_THE_TABLE = 16  # where the slides are said to be of different patients

_PATTERN = np.uint64(2**PATTERN_BITS - 1)
_ALIKE, _VERY_ALIKE = 16, 9  # bits in which two patterns differ; unrelated ones differ in about 30
_TOLERANCE = 10  # in a landmark's place: 2.5 pixels, of tissue that is about 200 across
# Six ways to take 24 of the 42 steadiest bits. A true match needs only one to be free of errors.
_HASHES = [sum(1 << bit for bit in range(42) if bit * step % 7 < 4) for step in range(1, 7)]
_ANCHORS = 16  # the strongest landmarks, whose pairs are tried
_NEIGHBOURS = 4  # with the same hash. Any more are reached through those.

Landmarks = NDArray[np.void]


def same_glass(
    fingerprints: Mapping[str, str | None], patients: Mapping[str, str | None] | None = None
) -> list[list[str]]:
    """The groups of two or more slides, each sorted by ID. Both mappings are by slide ID."""
    slides_of = defaultdict(list)
    for slide_id, fingerprint in sorted(fingerprints.items()):
        if fingerprint:
            slides_of[fingerprint].append(slide_id)
    marks, slides = list(map(landmarks, slides_of)), list(slides_of.values())

    def patients_of(index: int) -> set[str]:
        return {gist(patient) for patient in map((patients or {}).get, slides[index]) if patient}

    groups = np.arange(len(marks))
    for first, second in _candidates(marks):
        if groups[first] != groups[second]:
            ours, theirs = patients_of(first), patients_of(second)
            differ = ours and theirs and ours.isdisjoint(theirs)
            if agreement(marks[first], marks[second]) >= (ENOUGH_AGAINST_THE_TABLE if differ else ENOUGH):
                groups[groups == groups[second]] = groups[first]
    members = defaultdict[int, list[str]](list)
    for group, ids in zip(groups.tolist(), slides, strict=True):
        members[group] += ids
    return sorted(sorted(ids) for ids in members.values() if len(ids) > 1)


def agreement(ours: Landmarks, theirs: Landmarks) -> int:
    """How many landmarks look alike and lie alike."""
    distances = _distance(ours["code"][:, None], theirs["code"])
    mine = np.flatnonzero(distances.min(axis=1) <= _ALIKE)
    nearest = distances.argmin(axis=1)[mine]
    turns = _turn(ours["code"][mine], theirs["code"][nearest])
    turn = np.bincount(turns, minlength=1).argmax()
    mine, nearest = mine[turns == turn], nearest[turns == turn]
    if len(mine) < 3:
        return 0
    here, there = _places(ours)[mine], _places(theirs)[nearest]
    if int(turn).bit_count() % 2:  # a mirror image
        there = there.conj()
    # As complex numbers, any two landmarks give a similarity, there = scale * here + shift.
    a, b = np.nonzero(np.triu(here[:_ANCHORS, None] != here[:_ANCHORS]))
    scales = ((there[a] - there[b]) / (here[a] - here[b]))[:, None]
    misses = np.abs(there[a, None] + scales * (here - here[a, None]) - there)
    fitting = misses < _TOLERANCE * np.sqrt(np.abs(scales))
    return int(fitting.sum(axis=1).max(initial=0))


def _candidates(marks: Sequence[Landmarks]) -> list[tuple[int, int]]:
    """The pairs of slides in which two landmarks are very alike, and turned alike."""
    if len(marks) < 2:
        return []
    codes = np.concatenate([found["code"] for found in marks])
    owners = np.repeat(np.arange(len(marks)), list(map(len, marks)))
    hits = []
    for mask in _HASHES:
        hashes = codes & np.uint64(mask)
        order = np.argsort(hashes)
        hashes = hashes[order]
        for gap in range(1, _NEIGHBOURS + 1):
            equal = np.flatnonzero(hashes[gap:] == hashes[:-gap])
            a, b = order[equal], order[equal + gap]
            close = (_distance(codes[a], codes[b]) <= _VERY_ALIKE) & (owners[a] != owners[b])
            hits.append(np.minimum(a, b)[close] * len(codes) + np.maximum(a, b)[close])
    a, b = np.divmod(np.unique(np.concatenate(hits)), len(codes))
    votes = (owners[a] * len(marks) + owners[b]) * 8 + _turn(codes[a], codes[b])
    pairs, counts = np.unique(votes, return_counts=True)
    return [divmod(pair, len(marks)) for pair in np.unique(pairs[counts >= 2] // 8).tolist()]


def _distance(ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> NDArray[np.uint8]:
    distances: NDArray[np.uint8] = np.bitwise_count((ours ^ theirs) & _PATTERN)
    return distances


def _turn(ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> NDArray[np.int64]:
    """The flips (bits 0 and 1) and the transposition (bit 2) that lead from our pose to theirs."""
    first, second = ((codes >> np.uint64(PATTERN_BITS)).astype(np.int64) for codes in (ours, theirs))
    crossed = (second & 4) | (second & 1) << 1 | (second & 2) >> 1
    return first ^ np.where((first ^ second) & 4, crossed, second)


def _places(found: Landmarks) -> NDArray[np.complex128]:
    places: NDArray[np.complex128] = found["x"] + 1j * found["y"]
    return places
