"""The flag of a slide whose scale disagrees with the size of its nuclei.

A record holds only the width of the nuclei in pixels. The flag is derived from that and the slide's present
scale, so it goes when a table corrects the scale, and no new fit is needed.
"""

from collections import defaultdict
from collections.abc import Sequence

from stainops.slides.verdict import SCALE
from stainops.store.tables import SlideRow

PLAUSIBLE_WIDTHS = (2.5, 9.0)
"""The limits in µm of a slide's typical nucleus. It measures about 5, as a lymphocyte does in a section."""

_MAX_RATIO_TO_CENTRE = 2.0
_MIN_PEERS = 4  # A centre needs this many other slides to be compared with.


def with_scale_flags(rows: Sequence[SlideRow]) -> list[SlideRow]:
    """Return the rows with the flag on exactly those whose nuclei are implausible, or unlike their centre's.

    Widths are compared in µm, since one centre may scan at both 20x and 40x.
    """
    widths = {
        number: row.nucleus_width * row.mpp
        for number, row in enumerate(rows)
        if row.has_output and row.nucleus_width and row.mpp
    }
    # Only plausible slides speak for a centre, so that many wrong scales cannot put a right one in doubt.
    centres, doubted = defaultdict(list), set()
    for number, width in widths.items():
        if PLAUSIBLE_WIDTHS[0] <= width <= PLAUSIBLE_WIDTHS[1]:
            centres[rows[number].centre].append(number)
        else:
            doubted.add(number)
    for members in centres.values():
        members.sort(key=widths.__getitem__)
        doubted.update(members[rank] for rank in _outliers([widths[number] for number in members]))
    return [_flagged(row, widths[n] if n in doubted else None) for n, row in enumerate(rows)]


def _outliers(widths: Sequence[float]) -> list[int]:
    """Return the positions of the sorted widths that are far from the median of the others."""
    if (peers := len(widths) - 1) < _MIN_PEERS:
        return []
    found = []
    for rank, width in enumerate(widths):
        median = sum(widths[middle + (middle >= rank)] for middle in ((peers - 1) // 2, peers // 2)) / 2
        if max(width / median, median / width) >= _MAX_RATIO_TO_CENTRE:
            found.append(rank)
    return found


def _flagged(row: SlideRow, width: float | None) -> SlideRow:
    """Return a row that has the flag with `width` as its amount, or that lacks it if `width` is None."""
    if width is None and SCALE not in row.flags:
        return row
    flags = [flag for flag in row.flags if flag != SCALE]
    amounts = {flag: amount for flag, amount in row.amounts.items() if flag != SCALE}
    if width is None:
        return row.replace(flags=flags, amounts=amounts)
    return row.replace(flags=[*flags, SCALE], amounts=amounts | {SCALE: round(width, 2)})
