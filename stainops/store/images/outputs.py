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
    place: Callable[[Dataset, str], Location]
    """A function from a dataset and a slide's ID to the file or folder that holds the output."""
    size_ratio: float
    """The usual size of the output, as a multiple of the size of a JPEG-compressed source."""


OUTPUTS: dict[Output, OutputSpec] = {
    "concentrations": OutputSpec(
        "concentrations", ZarrWriter, lambda dataset, slide_id: dataset.folder(slide_id) / "concentrations", 8
    ),
    "normalized": OutputSpec(
        "normalized", ZarrWriter, lambda dataset, slide_id: dataset.folder(slide_id) / "normalized", 9
    ),
    "tiff": OutputSpec("normalized", TiffWriter, Dataset.tiff, 1.4),
}


def writers_of(dataset: Dataset, plan: Plan, outputs: Iterable[Output]) -> list[Writer]:
    """Return a writer for each of these outputs of a slide."""
    record, layout, stains = plan.record, plan.layout(), plan.profile.matrix.shape[1]
    scratch = dataset.ledger.attempt(record.slide_id)
    return [
        (OneShardWriter if isinstance(layout, FlatLayout) else writer)(
            record, layout, PixelFormat.of(image, stains), place(dataset, record.slide_id), scratch
        )
        for image, writer, place, _ in map(OUTPUTS.__getitem__, outputs)
    ]


def update_metadata(dataset: Dataset, plan: Plan) -> None:
    """Update the metadata in a finished slide's outputs from its changed record, and write the record."""
    for writer in writers_of(dataset, plan, plan.record.outputs):
        writer.update_metadata()
    dataset.write_record(plan.record)
