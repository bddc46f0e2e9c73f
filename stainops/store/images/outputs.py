"""The outputs that can be stored for a slide.

Each has a name in `settings.Output` and an entry in `OUTPUTS`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stainops.settings import Output
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.tiff import TiffWriter
from stainops.store.images.writer import Writer
from stainops.store.images.zarr import OneShardWriter, ZarrWriter
from stainops.store.layout import FlatLayout, ImageName, PixelFormat
from stainops.store.records import Plan


class OutputSpec(NamedTuple):
    """The definition of one kind of output."""

    image: ImageName
    """The image whose pixels the output holds."""
    writer: type[Writer]
    places: Callable[[Dataset, str], tuple[Location, ...]]
    """A function from a dataset and a slide's ID to each file or folder that may hold the output."""
    size_ratio: float
    """The usual size of the output, as a multiple of the size of a JPEG-compressed source."""

    def place(self, dataset: Dataset, slide_id: str) -> Location:
        """Return the place that holds a slide's output now, or the first if it has not been written."""
        first, *others = self.places(dataset, slide_id)
        return next(filter(Location.entry, others), first)


OUTPUTS: dict[Output, OutputSpec] = {
    "concentrations": OutputSpec(
        "concentrations",
        ZarrWriter,
        lambda dataset, slide_id: (dataset.folder(slide_id) / "concentrations",),
        8,
    ),
    "normalized": OutputSpec(
        "normalized", ZarrWriter, lambda dataset, slide_id: (dataset.folder(slide_id) / "normalized",), 9
    ),
    "tiff": OutputSpec("normalized", TiffWriter, Dataset.tiffs, 1.4),
}


def writers_of(dataset: Dataset, plan: Plan, outputs: Iterable[Output]) -> list[Writer]:
    """Return a writer for each of these outputs of a slide."""
    record, layout, stains = plan.record, plan.layout(), plan.profile.matrix.shape[1]
    scratch = dataset.ledger.attempt(record.slide_id)
    return [
        (OneShardWriter if isinstance(layout, FlatLayout) else spec.writer)(
            record, layout, PixelFormat.of(spec.image, stains), spec.place(dataset, record.slide_id), scratch
        )
        for spec in map(OUTPUTS.__getitem__, outputs)
    ]


def update_metadata(dataset: Dataset, plan: Plan) -> None:
    """Update the metadata in a finished slide's outputs from its changed record, and write the record."""
    for writer in writers_of(dataset, plan, plan.record.outputs):
        writer.update_metadata()
    dataset.write_record(plan.record)
