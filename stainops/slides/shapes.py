"""The connected parts of a mask, chosen by their size, their shape or what they hold."""

import math

import numpy as np
from scipy import ndimage

from stainops.stains.density import Mask


def connected(region: Mask, seeds: Mask) -> Mask:
    """`seeds`, and the parts of `region` that they reach."""
    return holding(region | seeds, seeds, share=0)


def holding(mask: Mask, inside: Mask, share: float) -> Mask:
    """The parts of which more than `share` lies `inside`."""
    if not (inside := inside & mask).any():
        return inside
    parts, count = ndimage.label(mask)
    held = np.bincount(parts[inside], minlength=count + 1)
    return (held > (share and share * np.bincount(parts[mask])))[parts]


def larger_than(mask: Mask, pixels: float) -> Mask:
    parts, _ = ndimage.label(mask, np.ones((3, 3)))
    return (np.bincount(parts[mask], minlength=1) > pixels)[parts]


def long(mask: Mask, length: float, slender: float = 1) -> Mask:
    """The parts that are at least `length` pixels long, and `slender` times as long as they are wide."""
    if not mask.any():
        return mask
    parts, _ = ndimage.label(mask)
    boxes = ndimage.find_objects(parts)
    lengths = np.array([0, *(math.hypot(y.stop - y.start, x.stop - x.start) for y, x in boxes)])
    return ((lengths >= length) & (lengths**2 >= slender * np.bincount(parts[mask])))[parts]


def straight(mask: Mask, bend: float) -> Mask:
    """The parts that spread across their axis by less than `bend` of their spread along it."""
    parts, count = ndimage.label(mask)
    spreads = [np.linalg.eigvalsh(np.cov(np.nonzero(parts == part))) for part in range(1, count + 1)]
    return np.array([False, *(across < bend**2 * along for across, along in spreads)])[parts]


def is_rectilinear(mask: Mask) -> bool:
    """Whether the mask's outline is mostly level or upright, with few corners."""
    level = mask[1:] ^ mask[:-1]
    corners = np.count_nonzero(level[:, 1:] ^ level[:, :-1])
    outline = np.count_nonzero(level) + np.count_nonzero(mask[:, 1:] ^ mask[:, :-1])
    return bool(corners <= 0.2 * outline)


def at_border(mask: Mask) -> Mask:
    """The parts that reach the image's border."""
    border = mask.copy()
    border[1:-1, 1:-1] = False
    return connected(mask, border)


def holes(mask: Mask, pixels: float) -> Mask:
    """What the mask encloses, in pieces of up to `pixels`."""
    parts, _ = ndimage.label(~mask)
    small = np.bincount(parts.ravel()) <= pixels
    small[np.concatenate([[0], parts[0], parts[-1], parts[:, 0], parts[:, -1]])] = False
    return small[parts]
