"""A bag: one slide's features in an h5 file, laid out as TRIDENT or STAMP reads it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.errors import UnreadableError
from stainops.formats.header_file import HeaderFile
from stainops.storage import Entry, Location, written_locally
from stainops.store.records import Record
from stainops.training.features.options import BagLayout
from stainops.training.slide_tiles import Positions

Attributes = Mapping[str, Any]

_FEATURES = {"trident": "features", "stamp": "feats"}
_HEAD = 16 << 10  # bytes that hold all but the arrays
_COPIED_AT_ONCE = 1024  # rows


@dataclass(frozen=True)
class BagFacts:
    """What a bag says of itself, in attributes of its file."""

    extractor: str
    revision: str
    pixels: str
    index: str
    input_size: int
    tiles: str
    """A digest of all that decides the features. While it holds, the bag need not be made again."""


@dataclass(frozen=True)
class Bag:
    """A whole bag in storage."""

    file: Location
    facts: BagFacts
    count: int
    width: int
    offset: int
    """Of the features in the file."""

    @classmethod
    def at(cls, entry: Entry, layout: BagLayout) -> "Bag | None":
        """None if the file is cut short, or was not written here. It costs one request."""
        import h5py

        header = HeaderFile(entry)
        header.at(0, _HEAD)  # now, as h5py lets only one thread read at a time
        try:
            with h5py.File(header) as file:
                features, facts = (
                    file[_FEATURES[layout]],
                    BagFacts(*(file.attrs[f.name] for f in fields(BagFacts))),
                )
                count, width = features.shape
                return cls(entry.location, facts, count, width, features.id.get_offset())
        except (OSError, KeyError, ValueError):
            return None

    def rows(self) -> Iterator[NDArray[np.float32]]:
        count, width = self.count, self.width
        for row in range(0, count, _COPIED_AT_ONCE):
            start, stop = (self.offset + 4 * width * n for n in (row, min(row + _COPIED_AT_ONCE, count)))
            yield np.frombuffer(self.file.read_range(start, stop), "<f4").reshape(-1, width)


@dataclass(frozen=True)
class Coordinates:
    """Where a slide's tiles lie, in each reader's terms."""

    record: Record
    positions: Positions
    overlap: int
    """Of neighbouring tiles, in their own pixels."""

    def for_trident(self) -> tuple[NDArray[Any], Attributes]:
        slide, tiles = self.record, self.positions
        span = round(tiles.span * slide.downsample)
        # TRIDENT finds a tile's extent from the ratio of the two, so the second must not be nominal.
        scanned = 10 * 2.0 ** round(math.log2(slide.downsample / slide.mpp)) if slide.mpp else 1.0
        magnifications = {
            "level0_magnification": scanned,
            "target_magnification": scanned * tiles.size / span,
        }
        return np.rint(tiles.xy * slide.downsample).astype(np.int64), {
            "name": PurePosixPath(slide.slide_id).stem,
            "patch_size": tiles.size,
            "patch_size_level0": span,
            "overlap": self.overlap,
            "level0_width": round(slide.width * slide.downsample),
            "level0_height": round(slide.height * slide.downsample),
            **{name: int(value) if value.is_integer() else value for name, value in magnifications.items()},
        }

    def for_stamp(self) -> tuple[NDArray[Any], Attributes]:
        mpp, tiles = self.record.mpp, self.positions
        if not mpp:
            raise UnreadableError("STAMP needs its scale; give its mpp in the table of `stainops run`")
        attributes = {"unit": "um", "tile_size_um": tiles.span * mpp, "tile_size_px": tiles.size}
        return (tiles.xy * mpp).astype(np.float32), attributes | {"feat_type": "tile"}


def write_bag(
    target: Location,
    layout: BagLayout,
    facts: BagFacts,
    place: Coordinates,
    width: int,
    rows: Iterable[NDArray[np.float32]],
) -> None:
    """The features go to a disk as they come. The bag appears when it is whole, or not at all."""
    import h5py

    coords, attributes = place.for_trident() if layout == "trident" else place.for_stamp()
    with written_locally(target) as path, h5py.File(path, "w", locking=False) as file:
        features = file.create_dataset(_FEATURES[layout], (len(coords), width), "<f4")
        corners = file.create_dataset("coords", coords.shape, coords.dtype)
        file.attrs.update(asdict(facts))
        features.attrs["encoder"] = facts.extractor
        (corners if layout == "trident" else file).attrs.update(attributes)
        corners[:], done = coords, 0
        for part in rows:
            features[done : done + len(part)] = part
            done += len(part)
        if done != len(coords):
            raise UnreadableError(f"the encoder gave {done} features for {len(coords)} tiles")
