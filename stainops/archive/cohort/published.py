"""The tables of public archives that cannot be read as they stand.

Each is recognised by its first lines, and is rewritten as the ordinary table that its makers meant.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice

from stainops.archive.cohort import cells
from stainops.archive.cohort.grids import Grid, RawLine

_Rewrite = Callable[[Iterator[RawLine]], Iterator[RawLine]]


def as_ordinary_table(grid: Grid) -> Grid:
    """Return a published table with a plain header and one kind of row, and any other grid unchanged."""
    start = "\n".join(",".join(texts) for texts in grid.top[:3])
    rewrite = next((rewrite for pattern, rewrite in _PUBLISHED.items() if re.match(pattern, start)), None)
    return replace(grid, lines=lambda: rewrite(grid.lines())) if rewrite else grid


def _camelyon16_reference(lines: Iterator[RawLine]) -> Iterator[RawLine]:
    """Add the missing header, and spell the classes as the training set's file names do."""
    yield 0, ["slide", "label", "histology", "size"]
    for number, row in lines:
        yield number, [*row[:1], *(cells.text(label).lower() for label in row[1:2]), *row[2:]]


def _camelyon17_stages(lines: Iterator[RawLine]) -> Iterator[RawLine]:
    """Give each slide a row with its own stage, and with that of its patient, whose row names a ZIP file."""
    rows = [(n, cells.text(row[0]), cells.text(row[1])) for n, row in islice(lines, 1, None) if len(row) > 1]
    stages = {name: stage for _, name, stage in rows}
    yield 1, ["slide", "label", "stage", "patient_stage"]
    for number, name, stage in rows:
        if not name.endswith(".zip"):
            yield number, [name, stage, stage, stages.get(f"{name.partition('_node')[0]}.zip")]


def _panda(lines: Iterator[RawLine]) -> Iterator[RawLine]:
    """Make the data provider the centre and the ISUP grade the label, and keep both under their own names."""
    number, header = next(lines)
    yield number, [*header, "centre", "label"]
    yield from ((number, [*row, *row[1:3]]) for number, row in lines)


def _tcga_biotab(lines: Iterator[RawLine]) -> Iterator[RawLine]:
    """Drop the second and third lines, which give each column's other name and its code."""
    return chain(islice(lines, 1), islice(lines, 2, None))


_PUBLISHED: dict[str, _Rewrite] = {
    r"(?i)test_\d{3},(normal|tumor),": _camelyon16_reference,
    r"patient,stage\npatient_\d{3}(\.zip|_node_\d)": _camelyon17_stages,
    r"image_id,data_provider,isup_grade,gleason_score\n": _panda,
    r".*\n.*\nCDE_ID:": _tcga_biotab,
}
