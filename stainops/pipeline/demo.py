"""A small synthetic archive of several centres, to try the real pipeline on."""

import tempfile
from pathlib import Path

from stainops.errors import SetupError
from stainops.formats.slide import encode_image
from stainops.report.picture import before_after
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.synthetic import write_cohort


def make_archive(dest_url: str) -> tuple[Location, Location]:
    """Write the demo's slides and cohort table under DEST, unless they exist, and return both paths."""
    dest = Location.parse(dest_url, "dest")
    archive = dest / "demo-archive"
    table = archive / "cohort.csv"
    if table.entry():
        return archive, table
    if (dest / "dataset.json").entry():
        raise SetupError(f"{dest} is a dataset already; give the demo a folder of its own")
    with tempfile.TemporaryDirectory() as scratch:
        local_table = write_cohort(Path(scratch))
        for path in [*Path(scratch).glob("*/*"), local_table]:  # The table comes last, to mark completion.
            (archive / path.relative_to(scratch).as_posix()).write(path.read_bytes())
    return archive, table


def draw_picture(dataset: Dataset) -> Location:
    """Write a picture of the dataset's slides before and after normalisation, and return its path."""
    picture = dataset.root / "before-after.png"
    picture.write(encode_image(before_after(dataset, Index(dataset).sorted_rows()), "PNG"))
    return picture
