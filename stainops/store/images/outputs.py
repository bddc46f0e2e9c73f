"""What can be stored of a slide. An output is its name in `settings.Output`, and a line in `OUTPUTS`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stainops.settings import Output
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.tiff import TiffWriter
from stainops.store.images.writer import Writer
from stainops.store.images.zarr import OneShardWriter, ZarrWriter
from stainops.store.layout import FlatLayout, ImageName, Pixels
from stainops.store.records import Plan


class Declaration(NamedTuple):
    image: ImageName
    """Whose pixels it holds."""
    writer: type[Writer]
    place: Callable[[Dataset, str], Location]
    """The file or folder that holds all of it, for a slide's ID."""
    times_source: float
    """Its usual size, as a multiple of a JPEG source's."""


OUTPUTS: dict[Output, Declaration] = {
    "concentrations": Declaration(
        "concentrations", ZarrWriter, lambda dataset, slide_id: dataset.folder(slide_id) / "concentrations", 8
    ),
    "normalized": Declaration(
        "normalized", ZarrWriter, lambda dataset, slide_id: dataset.folder(slide_id) / "normalized", 9
    ),
    "tiff": Declaration("normalized", TiffWriter, Dataset.tiff, 1.4),
}


def redescribe(dataset: Dataset, plan: Plan) -> None:
    """Write a finished slide's changed record, after what its outputs repeat of it."""
    for writer in writers_of(dataset, plan, plan.record.outputs):
        writer.redescribe()
    dataset.write_record(plan.record)


def writers_of(dataset: Dataset, plan: Plan, outputs: Iterable[Output]) -> list[Writer]:
    """A writer for each of these outputs of a slide."""
    record, layout, stains = plan.record, plan.layout(), plan.profile.matrix.shape[1]
    scratch = dataset.ledger.attempt(record.slide_id)
    return [
        (OneShardWriter if isinstance(layout, FlatLayout) else writer)(
            record, layout, Pixels.of(image, stains), place(dataset, record.slide_id), scratch
        )
        for image, writer, place, _ in map(OUTPUTS.__getitem__, outputs)
    ]
