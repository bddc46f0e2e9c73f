"""Back from a record to its source. Patches are too many for a record, so the ledger lists them."""

import pyarrow as pa

from stainops.archive.listing import ListedSlide
from stainops.archive.patch_list import PatchList
from stainops.errors import DamagedError
from stainops.formats.slide import Slide
from stainops.slides.opening import open_slide
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.records import Record


def open_source(dataset: Dataset, record: Record) -> Slide:
    """What a slide was made from. Raises `UnreadableError`, now or when it is read, if that has changed."""
    if patches := patches_of(dataset, record):
        return patches.open(record.table_mpp, record.mosaic)
    return open_slide(record.unchanged_source(), record.table_mpp)


def patches_of(dataset: Dataset, record: Record) -> PatchList | None:
    """None for a slide that is not one of patches."""
    if not record.patch_facts:
        return None
    source = Location.parse(record.source.removesuffix(record.slide_id))
    patches = PatchList(source, patches_file(dataset, record.key).read_if_present() or b"")
    try:
        patches.table()
    except (pa.ArrowException, OSError):
        raise DamagedError("the list of its patches is lost or damaged; `stainops run` restores it") from None
    return patches


def keep_patches(dataset: Dataset, key: str, slide: ListedSlide) -> None:
    """Store the list of a slide's patches, if it has any and the ledger does not have just that."""
    file = patches_file(dataset, key)
    if slide.patches and file.read_if_present() != slide.patches.parquet:
        file.write(slide.patches.parquet)


def patches_file(dataset: Dataset, key: str) -> Location:
    return dataset.ledger(key) / "patches.parquet"
