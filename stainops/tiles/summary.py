"""The summary of a tile index: what each split and centre holds, and what was left out."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from stainops.storage import Location
from stainops.tiles.confounding import Confounding
from stainops.tiles.splits import SPLITS

_MAX_CENTRES = 6  # The table has this many rows of centres for a split, and pools the smaller ones.
_MAX_CLASSES = 9
_GROUPING = ("split", "centre", "slide_id", "patient", "label", "value", "event")


@dataclass(frozen=True)
class _Tally:
    """The number of tiles that share a slide, a split and a target."""

    split: str | None
    centre: str
    slide_id: str
    patient: str | None
    label: str | None
    value: float | None
    event: bool | None
    tiles: int


@dataclass
class IndexSummary:
    """The result of `write_tiles`: where the index is, what is in it and what was left out."""

    file: Location
    failures: dict[str, str] = field(default_factory=dict)
    """The reason why each slide that could not be indexed is left out, by slide ID."""
    notices: list[str] = field(default_factory=list)
    """What else was left out and why, and anything that deserves a look."""
    options: str = ""
    """The options that were in force, whether given or remembered, as they would be typed."""
    understood: list[str] = field(default_factory=list)
    """Lines that say how each table and the target were read."""
    confounding: Confounding | None = None
    """How well the centre alone predicts the target, if there are several centres and outcomes."""
    _tallies: list[_Tally] = field(default_factory=list, repr=False)

    @property
    def tiles(self) -> Counter[tuple[str | None, str | None]]:
        """The number of tiles for each (split, label)."""
        counts: Counter[tuple[str | None, str | None]] = Counter()
        for tally in self._tallies:
            counts[tally.split, tally.label] += tally.tiles
        return counts

    @property
    def slides(self) -> int:
        """The number of slides that have at least one tile."""
        return len({tally.slide_id for tally in self._tallies})

    def add(self, rows: pa.Table) -> None:
        """Count some rows of the index."""
        counts = rows.group_by(_GROUPING).aggregate([("x", "count")]).rename_columns({"x_count": "tiles"})
        self._tallies += [_Tally(**count) for count in counts.to_pylist()]

    def table(self) -> list[list[str]]:
        """Return the headings and rows of a table that counts each split's centres and targets.

        Classes are counted in tiles, and events in patients.
        """
        sizes = Counter(centre for centre, _ in {(t.centre, t.slide_id) for t in self._tallies})
        shown = _largest(sizes, _MAX_CENTRES)
        pooled = f"{len(sizes) - len(shown):,} others"
        groups = defaultdict(list)
        for tally in self._tallies:
            place = shown.index(tally.centre) if tally.centre in shown else len(shown)
            groups[(*SPLITS, None).index(tally.split), place].append(tally)
        named = [([(*SPLITS, "none")[s], (*shown, pooled)[c]], groups[s, c]) for s, c in sorted(groups)]
        rows = [(names, self._figures(tallies)) for names, tallies in (*named, (["all", ""], self._tallies))]
        return [["split", "centre", *rows[-1][1]], *([*names, *cells.values()] for names, cells in rows)]

    def _figures(self, tallies: Sequence[_Tally]) -> dict[str, str]:
        """Return the cells of one row of the table, by heading."""
        counts = {
            "patients": len({tally.patient for tally in tallies} - {None}),
            "slides": len({tally.slide_id for tally in tallies}),
            "tiles": sum(tally.tiles for tally in tallies),
        }
        values = {(t.patient or t.slide_id, t.value, t.event) for t in tallies if t.value is not None}
        figures = {}
        if any(tally.event is not None for tally in self._tallies):
            counts["events"] = sum(bool(event) for *_, event in values)
            counts["censored"] = len(values) - counts["events"]
        elif any(tally.value is not None for tally in self._tallies):
            figures["median"] = f"{statistics.median(v for _, v, _ in values):.4g}" if values else "–"
        else:
            counts |= self._class_counts(tallies)
        return {heading: f"{count:,}" for heading, count in counts.items()} | figures

    def _class_counts(self, tallies: Sequence[_Tally]) -> dict[str, int]:
        sizes = Counter(tally.label for tally in self._tallies)
        classes = Counter({label: size for label, size in sizes.items() if label})
        headings = {label: repr(label) for label in _largest(classes, _MAX_CLASSES)}
        others = f"{len(classes) - len(headings):,} others"
        counts = dict.fromkeys([*headings.values(), *[others] * (len(classes) > len(headings))], 0)
        counts |= {"no label": 0} if None in sizes else {}
        for tally in tallies:
            counts[headings.get(tally.label, others) if tally.label else "no label"] += tally.tiles
        return counts


def _largest(sizes: Counter[str], limit: int) -> list[str]:
    """Return all names if there are at most `limit`, or else the `limit - 1` largest, sorted by name."""
    by_size = sorted(sizes, key=lambda name: (-sizes[name], name))
    return sorted(by_size if len(by_size) <= limit else by_size[: limit - 1])
