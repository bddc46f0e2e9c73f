"""Fingerprints, which recognise a rescan of the same physical slide.

A fingerprint is a list of landmarks, each the position of a blob in the tissue and a binary code for the
texture around it. The blobs are extrema of a difference of Gaussians, as in SIFT (Lowe, 2004), so they depend
on neither the scale nor the scanned area. The section's outline is not used, because all needle cores have
much the same outline.

`find_rescans` avoids comparing every pair of slides. Landmarks that share a hash propose a pair, and the pair
is confirmed if a single similarity transform aligns many landmarks with similar codes.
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
"""The stored form of a landmark. `x` and `y` are in quarters of a pixel of the reduced overview. The low
61 bits of `code` are the landmark's pattern, and the top three are its pose."""
_PATTERN_BITS = 61
_PATTERN_MASK = np.uint64(2**_PATTERN_BITS - 1)

# Finding landmarks.
_MIN_LANDMARKS = 16
_MAX_LANDMARKS = 64  # These take 1,024 characters in base64.
_MAX_TISSUE_PIXELS = 200**2  # The overview is reduced until it has no more tissue than this,
_MAX_PIXELS = 800**2  # and no more pixels in all, which matters where fragments lie far apart.
_MAX_SIDE = 2**16 // 4 - 1  # A position in quarters of a pixel must fit in 16 bits.
_SIGMAS = 1.4 * 2 ** (np.arange(8) / 3)
_MIN_CONTRAST = 0.002  # A fainter blob may be noise.

# Describing landmarks.
_WINDOW_SIGMAS = 12  # The window around a blob is this many of its sigmas wide,
_WINDOW_SAMPLES = 16  # and has this many samples a side.
_DCT_BASIS = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(_WINDOW_SAMPLES) + 0.5) / _WINDOW_SAMPLES)
# The pattern uses the DCT's lowest 8 x 8 frequencies, most stable first. It leaves out the mean and the two
# frequencies that set the pose.
_FREQUENCIES = sorted(np.ndindex(8, 8), key=lambda frequency: math.hypot(*frequency))[3:]

# Matching landmarks.
_CHANCE_AGREEMENT = 4  # No more landmarks than this have been seen to agree by chance.
_MIN_AGREEMENT = 8
_MIN_AGREEMENT_ACROSS_PATIENTS = 16  # Contradicting the cohort table takes more evidence.
_SIMILAR_BITS, _VERY_SIMILAR_BITS = 16, 9  # Unrelated patterns differ in about 30 bits.
_POSITION_TOLERANCE = 10  # This is 2.5 pixels, on tissue that is about 200 pixels across.
# Each hash takes 24 of the 42 most stable bits. A true match needs only one of the six to be free of errors.
_HASH_MASKS = [sum(1 << bit for bit in range(42) if bit * step % 7 < 4) for step in range(1, 7)]
_ANCHORS = 16  # Only pairs among this many of the strongest landmarks are used to propose a transform.
_NEIGHBOURS = 4  # A landmark is compared with this many that share its hash. Those lead on to any others.

Plane = NDArray[np.float32]
Landmarks = NDArray[np.void]
"""A one-dimensional array of `LANDMARK`, strongest first."""


def fingerprint(survey: Survey) -> str | None:
    """Return a slide's landmarks as up to 1,024 base64 characters, or None if its tissue has too few."""
    if not survey.section.any():
        return None
    texture, inside = _texture(survey)
    steps = np.sqrt(np.diff(_SIGMAS**2, prepend=0))  # Successive blurs add in quadrature.
    blurred = np.stack([texture := ndimage.gaussian_filter(texture, step, truncate=3) for step in steps])
    level, y, x = _find_blobs(np.diff(blurred, axis=0), inside)
    if len(level) < _MIN_LANDMARKS:
        return None
    landmarks = np.empty(len(level), LANDMARK)
    landmarks["x"], landmarks["y"] = np.rint(4 * x), np.rint(4 * y)
    landmarks["code"] = _describe_blobs(blurred, level, y, x)
    return base64.b64encode(landmarks.tobytes()).decode()


def find_rescans(
    fingerprints: Mapping[str, str | None], patients: Mapping[str, str | None] | None = None
) -> list[list[str]]:
    """Return the groups of two or more slide IDs that are scans of the same physical slide, sorted.

    Args:
        fingerprints: The fingerprint of each slide, by slide ID.
        patients: The patient of each slide, by slide ID. Patient IDs are compared exactly, so they must
            already be in canonical spelling. Slides of different patients need more evidence to be grouped.
    """
    slides_of = defaultdict(list)
    for slide_id, fingerprint in sorted(fingerprints.items()):
        if fingerprint:
            slides_of[fingerprint].append(slide_id)
    landmarks, slides = list(map(decode_landmarks, slides_of)), list(slides_of.values())

    def patients_of(index: int) -> set[str]:
        return set(filter(None, map((patients or {}).get, slides[index])))

    groups = np.arange(len(landmarks))
    for first, second in _candidate_pairs(landmarks):
        if groups[first] != groups[second]:
            a, b = patients_of(first), patients_of(second)
            needed = _MIN_AGREEMENT_ACROSS_PATIENTS if a and b and a.isdisjoint(b) else _MIN_AGREEMENT
            if agreement(landmarks[first], landmarks[second]) >= needed:
                groups[groups == groups[second]] = groups[first]
    members = defaultdict[int, list[str]](list)
    for group, ids in zip(groups.tolist(), slides, strict=True):
        members[group] += ids
    return sorted(sorted(ids) for ids in members.values() if len(ids) > 1)


def is_same_tissue(first: str | None, second: str | None) -> bool | None:
    """Return whether two fingerprints are of one physical slide, or None if they cannot tell."""
    if not (first and second):
        return None
    count = agreement(decode_landmarks(first), decode_landmarks(second))
    return None if _CHANCE_AGREEMENT < count < _MIN_AGREEMENT else count >= _MIN_AGREEMENT


def decode_landmarks(fingerprint: str) -> Landmarks:
    return np.frombuffer(base64.b64decode(fingerprint), LANDMARK)


def agreement(first: Landmarks, second: Landmarks) -> int:
    """Count the landmarks of two slides that match in pattern and, under the best transform, in position."""
    distances = _pattern_distance(first["code"][:, None], second["code"])
    matched = np.flatnonzero(distances.min(axis=1) <= _SIMILAR_BITS)
    nearest = distances.argmin(axis=1)[matched]
    poses = _relative_pose(first["code"][matched], second["code"][nearest])
    pose = np.bincount(poses, minlength=1).argmax()
    matched, nearest = matched[poses == pose], nearest[poses == pose]
    if len(matched) < 3:
        return 0
    source, target = _positions(first)[matched], _positions(second)[nearest]
    if int(pose).bit_count() % 2:  # An odd number of flips makes a mirror image.
        target = target.conj()
    # As complex numbers, any two matches define a similarity transform: target = scale * source + shift.
    a, b = np.nonzero(np.triu(source[:_ANCHORS, None] != source[:_ANCHORS]))
    scales = ((target[a] - target[b]) / (source[a] - source[b]))[:, None]
    errors = np.abs(target[a, None] + scales * (source - source[a, None]) - target)
    inliers = errors < _POSITION_TOLERANCE * np.sqrt(np.abs(scales))
    return int(inliers.sum(axis=1).max(initial=0))


def _texture(survey: Survey) -> tuple[Plane, NDArray[np.bool_]]:
    """Return how much darker each pixel is than the tissue around it, and a mask of the tissue.

    Both are cut to the section's bounding box and reduced in size. Glass has a texture of 0.
    """
    rows, columns = (np.flatnonzero(survey.section.any(axis)) for axis in (1, 0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    section = ndimage.binary_erosion(survey.section[box], iterations=2)  # Its rim is blended with glass.
    darkness = 1 - survey.overview[box] @ (1 / 3 / survey.white).astype(np.float32)
    share = min(_MAX_TISSUE_PIXELS / np.count_nonzero(survey.section), _MAX_PIXELS / section.size, 1)
    factor = min(math.sqrt(share), _MAX_SIDE / max(section.shape))
    size = max(round(section.shape[1] * factor), 1), max(round(section.shape[0] * factor), 1)
    mass, cover = (
        np.asarray(Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))
        for plane in (darkness * section, section)
    )
    around, weight = (ndimage.gaussian_filter(plane, _SIGMAS[-1], truncate=3) for plane in (mass, cover))
    return mass - cover * around / np.maximum(weight, 1e-3), cover > 0.5


def _find_blobs(differences: Plane, inside: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the (3, n) level, y and x of the strongest round blobs, interpolated between samples.

    `differences` is a (level, y, x) difference of Gaussians. Only extrema within the mask `inside` count.
    """
    strength = np.abs(differences)
    highest = strength
    for _ in range(3):  # This finds the maximum of each 3 x 3 x 3 block faster than SciPy does.
        highest = np.moveaxis(np.maximum(np.maximum(highest[:-2], highest[1:-1]), highest[2:]), 0, -1)
    peaks = (strength[1:-1, 1:-1, 1:-1] == highest) & (highest > _MIN_CONTRAST) & inside[1:-1, 1:-1]
    indices = np.array(np.nonzero(peaks)) + 1

    def shifted(step: NDArray[np.int_]) -> Plane:
        return strength[tuple(indices + step[:, None])]

    steps = np.eye(3, dtype=int)
    peak = shifted(0 * steps[0])
    slopes = np.array([shifted(step) - shifted(-step) for step in steps]) / 2
    curvatures = np.array([2 * peak - shifted(step) - shifted(-step) for step in steps])
    _, down, right = steps
    diagonal, antidiagonal = down + right, down - right
    dxy = (shifted(diagonal) + shifted(-diagonal) - shifted(antidiagonal) - shifted(-antidiagonal)) / 4
    _, dyy, dxx = curvatures
    # Along a ridge, a peak has no stable position, so round blobs are preferred.
    roundness = (dyy * dxx - dxy**2) / np.maximum((dyy + dxx) ** 2, 1e-12)
    count = min(np.count_nonzero(roundness > 0.1), _MAX_LANDMARKS)
    best = np.argsort(-peak * roundness, kind="stable")[:count]
    positions: NDArray[np.float64] = (indices + slopes / np.maximum(curvatures, 1e-9))[:, best]
    return positions


def _describe_blobs(
    blurred: Plane, level: NDArray[np.float64], y: NDArray[np.float64], x: NDArray[np.float64]
) -> NDArray[np.uint64]:
    """Return a 64-bit code for each blob: the pattern of the window around it, and the window's pose.

    The pose is the flips and the transposition that give the window's gradient a standard direction. The
    pattern is the signs of the window's DCT in that pose, so it survives mirroring and quarter turns.
    """
    offsets = np.linspace(-0.5, 0.5, _WINDOW_SAMPLES)
    widths = (_WINDOW_SIGMAS * _SIGMAS[0] * 2 ** (level / 3))[:, None, None]
    positions = np.broadcast_arrays(
        np.maximum(np.rint(level) - 2, 0)[:, None, None],
        y[:, None, None] + widths * offsets[:, None],
        x[:, None, None] + widths * offsets,
    )
    spectra = _DCT_BASIS @ ndimage.map_coordinates(blurred, positions, order=1) @ _DCT_BASIS.T
    flip_y, flip_x = spectra[:, 1, 0] < 0, spectra[:, 0, 1] < 0
    transposed = np.abs(spectra[:, 1, 0]) > np.abs(spectra[:, 0, 1])
    spectra[flip_y, 1::2] *= -1
    spectra[flip_x, :, 1::2] *= -1
    spectra[transposed] = spectra[transposed].swapaxes(1, 2)
    bits = np.column_stack([*(spectra[:, v, u] > 0 for v, u in _FREQUENCIES), flip_x, flip_y, transposed])
    return np.packbits(bits, axis=1, bitorder="little").view("<u8")[:, 0]


def _candidate_pairs(landmarks: Sequence[Landmarks]) -> list[tuple[int, int]]:
    """Return the index pairs of slides that share two very similar landmarks in the same relative pose."""
    if len(landmarks) < 2:
        return []
    codes = np.concatenate([slide["code"] for slide in landmarks])
    owners = np.repeat(np.arange(len(landmarks)), list(map(len, landmarks)))
    hits = []
    for mask in _HASH_MASKS:
        hashes = codes & np.uint64(mask)
        order = np.argsort(hashes)
        hashes = hashes[order]
        for gap in range(1, _NEIGHBOURS + 1):
            equal = np.flatnonzero(hashes[gap:] == hashes[:-gap])
            a, b = order[equal], order[equal + gap]
            close = (_pattern_distance(codes[a], codes[b]) <= _VERY_SIMILAR_BITS) & (owners[a] != owners[b])
            hits.append(np.minimum(a, b)[close] * len(codes) + np.maximum(a, b)[close])
    a, b = np.divmod(np.unique(np.concatenate(hits)), len(codes))
    # Each vote packs a pair of slides and one of the 8 relative poses into an integer.
    votes = (owners[a] * len(landmarks) + owners[b]) * 8 + _relative_pose(codes[a], codes[b])
    pairs, counts = np.unique(votes, return_counts=True)
    return [divmod(pair, len(landmarks)) for pair in np.unique(pairs[counts >= 2] // 8).tolist()]


def _pattern_distance(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint8]:
    """Return the number of bits in which the patterns of landmarks' codes differ."""
    distances: NDArray[np.uint8] = np.bitwise_count((first ^ second) & _PATTERN_MASK)
    return distances


def _relative_pose(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return the flips (bits 0 and 1) and transposition (bit 2) from the poses of `first` to `second`."""
    a, b = ((codes >> np.uint64(_PATTERN_BITS)).astype(np.int64) for codes in (first, second))
    # A transposition exchanges the two flips.
    swapped = (b & 4) | (b & 1) << 1 | (b & 2) >> 1
    return a ^ np.where((a ^ b) & 4, swapped, b)


def _positions(landmarks: Landmarks) -> NDArray[np.complex128]:
    """Return the positions of landmarks as complex numbers, x + iy."""
    positions: NDArray[np.complex128] = landmarks["x"] + 1j * landmarks["y"]
    return positions
