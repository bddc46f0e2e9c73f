"""What stays the same when a glass is scanned again: where its tissue has blobs, and what lies round each.

The blobs are extrema of a difference of Gaussians, as in SIFT (Lowe, 2004), so they do not depend on the
scale or on the scanned area. The section's outline is left out, because all needle cores have the same.

Which slides show the same glass, from their fingerprints, without comparing every pair.

Landmarks that share a hash propose a pair of slides. The pair holds if many landmarks look alike and one
shift, scale and turn lays them on each other.
"""

import base64
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from stainops.slides.survey import Survey

LANDMARK = np.dtype([("x", "<u2"), ("y", "<u2"), ("code", "<u8")])
"""A blob's place, in quarters of a pixel of the reduced overview. `code` is its pose, above its pattern."""
PATTERN_BITS = 61

_FEWEST = 16
_MOST = 64  # which makes 1,024 characters
_AREA = 200**2  # pixels of tissue in the reduced overview
_CANVAS = 800**2  # and of all of it, where fragments lie far apart
_LONGEST = 2**16 // 4 - 1
_SIGMAS = 1.4 * 2 ** (np.arange(8) / 3)
_WINDOW = 12  # sigmas across
_SAMPLES = 16  # across the window
_FAINTEST = 0.002  # a blob's contrast, below which it may be noise
_COSINES = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(_SAMPLES) + 0.5) / _SAMPLES)
# The DCT's lowest 8 x 8 frequencies, steadiest first, less the mean and the two that set the pose.
_FREQUENCIES = sorted(np.ndindex(8, 8), key=lambda frequency: math.hypot(*frequency))[3:]

Plane = NDArray[np.float32]


def fingerprint(survey: Survey) -> str | None:
    """Up to 1,024 characters for `same_glass` to compare, or None if the tissue shows too little."""
    if not survey.section.any():
        return None
    texture, inside = _texture(survey)
    steps = np.sqrt(np.diff(_SIGMAS**2, prepend=0))  # blurs add in quadrature
    blurred = np.stack([texture := ndimage.gaussian_filter(texture, step, truncate=3) for step in steps])
    level, y, x = _blobs(np.diff(blurred, axis=0), inside)
    if len(level) < _FEWEST:
        return None
    found = np.empty(len(level), LANDMARK)
    found["x"], found["y"] = np.rint(4 * x), np.rint(4 * y)
    found["code"] = _codes(blurred, level, y, x)
    return base64.b64encode(found.tobytes()).decode()


def landmarks(fingerprint: str) -> NDArray[np.void]:
    return np.frombuffer(base64.b64decode(fingerprint), LANDMARK)


def _texture(survey: Survey) -> tuple[Plane, NDArray[np.bool_]]:
    """How much darker than its surroundings the tissue is, with 0 for glass; and where the tissue is."""
    rows, columns = (np.flatnonzero(survey.section.any(axis)) for axis in (1, 0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    section = ndimage.binary_erosion(survey.section[box], iterations=2)  # its rim is blended with glass
    darkness = 1 - survey.overview[box] @ (1 / 3 / survey.white).astype(np.float32)
    share = min(_AREA / np.count_nonzero(survey.section), _CANVAS / section.size, 1)
    factor = min(math.sqrt(share), _LONGEST / max(section.shape))
    size = max(round(section.shape[1] * factor), 1), max(round(section.shape[0] * factor), 1)
    mass, cover = (
        np.asarray(Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))
        for plane in (darkness * section, section)
    )
    around, weight = (ndimage.gaussian_filter(plane, _SIGMAS[-1], truncate=3) for plane in (mass, cover))
    return mass - cover * around / np.maximum(weight, 1e-3), cover > 0.5


def _blobs(differences: Plane, inside: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The (level, y, x) of the strongest extrema, to a fraction of a step."""
    strength = np.abs(differences)
    highest = strength
    for _ in range(3):  # the maximum of each 3 x 3 x 3, sooner than scipy has it
        highest = np.moveaxis(np.maximum(np.maximum(highest[:-2], highest[1:-1]), highest[2:]), 0, -1)
    peaks = (strength[1:-1, 1:-1, 1:-1] == highest) & (highest > _FAINTEST) & inside[1:-1, 1:-1]
    at = np.array(np.nonzero(peaks)) + 1

    def near(step: NDArray[np.int_]) -> Plane:
        return strength[tuple(at + step[:, None])]

    steps = np.eye(3, dtype=int)
    peak = near(0 * steps[0])
    slopes = np.array([near(step) - near(-step) for step in steps]) / 2
    bends = np.array([2 * peak - near(step) - near(-step) for step in steps])
    _, down, right = steps
    twist = (near(down + right) + near(-down - right) - near(down - right) - near(right - down)) / 4
    # Along a ridge, a peak has no steady place.
    roundness = (bends[1] * bends[2] - twist**2) / np.maximum((bends[1] + bends[2]) ** 2, 1e-12)
    best = np.argsort(-peak * roundness, kind="stable")[: min(np.count_nonzero(roundness > 0.1), _MOST)]
    places: NDArray[np.float64] = (at + slopes / np.maximum(bends, 1e-9))[:, best]
    return places


def _codes(
    blurred: Plane, level: NDArray[np.float64], y: NDArray[np.float64], x: NDArray[np.float64]
) -> NDArray[np.uint64]:
    """The signs of each window's DCT, once it is flipped and transposed to a pose that its own slope sets."""
    across = np.linspace(-0.5, 0.5, _SAMPLES)
    reach = (_WINDOW * _SIGMAS[0] * 2 ** (level / 3))[:, None, None]
    places = np.broadcast_arrays(
        np.maximum(np.rint(level) - 2, 0)[:, None, None],
        y[:, None, None] + reach * across[:, None],
        x[:, None, None] + reach * across,
    )
    spectra = _COSINES @ ndimage.map_coordinates(blurred, places, order=1) @ _COSINES.T
    flip_y, flip_x = spectra[:, 1, 0] < 0, spectra[:, 0, 1] < 0
    transposed = np.abs(spectra[:, 1, 0]) > np.abs(spectra[:, 0, 1])
    spectra[flip_y, 1::2] *= -1
    spectra[flip_x, :, 1::2] *= -1
    spectra[transposed] = spectra[transposed].swapaxes(1, 2)
    bits = np.column_stack([*(spectra[:, v, u] > 0 for v, u in _FREQUENCIES), flip_x, flip_y, transposed])
    return np.packbits(bits, axis=1, bitorder="little").view("<u8")[:, 0]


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


def find_rescans(
    fingerprints: Mapping[str, str | None], patients: Mapping[str, str | None] | None = None
) -> list[list[str]]:
    """The groups of two or more slides, each sorted by ID. Both mappings are by slide ID."""
    slides_of = defaultdict(list)
    for slide_id, fingerprint in sorted(fingerprints.items()):
        if fingerprint:
            slides_of[fingerprint].append(slide_id)
    marks, slides = list(map(landmarks, slides_of)), list(slides_of.values())

    def patients_of(index: int) -> set[str]:
        return set(filter(None, map((patients or {}).get, slides[index])))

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
