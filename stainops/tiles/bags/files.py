"""One bag: an h5 file with the features of a slide's tiles, laid out as TRIDENT or STAMP reads it.

h5py only parses and composes a bag's header. The features are read and written as plain bytes, so they need
little memory, and a failure of storage never happens inside HDF5, which cannot recover from one.
"""

import io
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.errors import MissingError, SetupError, UnreadableError
from stainops.formats.header_file import HeaderFile
from stainops.storage import Entry, Location, local_staging_path
from stainops.store.records import Record
from stainops.tiles.grid import TilePositions
from stainops.tiles.options import BagLayout

Attributes = Mapping[str, Any]

_FEATURES_DATASET: dict[BagLayout, str] = {"trident": "features", "stamp": "feats"}
_HEADER_BYTES = 16 << 10  # The start of a bag holds everything but its arrays.
_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class BagProvenance:
    """How a bag was made. Each field is stored as an attribute of the h5 file."""

    extractor: str
    revision: str
    pixels: str
    index: str
    input_size: int
    tiles: str
    """The digest of all inputs to the features. As long as it is unchanged, the bag is up to date."""


@dataclass(frozen=True)
class Bag:
    """What the header of a complete bag says. The bag has `width` features for each of its `tiles`."""

    file: Location
    tiles: int
    width: int
    layout: BagLayout
    input_size: int
    source_key: str | None
    """The source key of the slide that the bag was made from. Bags of dataset format 2 do not state it."""
    digest: str
    """The digest of all inputs to the features."""
    offset: int
    """The position in the file, in bytes, at which the features start."""
    version: str
    """The `file_version` at which the header was read."""

    @classmethod
    def read(cls, entry: Entry) -> "Bag | None":
        """Read a bag's header in one request. Return None if it is gone, truncated, or not one of ours."""
        import h5py

        header = HeaderFile(entry)
        try:
            # The header is fetched first, because h5py lets only one thread read at a time.
            header.read_at(0, _HEADER_BYTES)
            with h5py.File(header) as file:
                layout: BagLayout = "stamp" if _FEATURES_DATASET["stamp"] in file else "trident"
                features, stated = file[_FEATURES_DATASET[layout]], file.attrs
                if features.dtype != "<f4" or (offset := features.id.get_offset()) is None:
                    return None
                tiles, width = features.shape
                made_from = int(stated["input_size"]), stated.get("source_key"), stated["tiles"]
                return cls(entry.location, tiles, width, layout, *made_from, offset, file_version(entry))
        except (MissingError, OSError, KeyError, ValueError):
            return None

    def parts(self) -> Iterator[NDArray[np.float32]]:
        """Yield the features in (n, width) parts, so that a bag can be copied in little memory.

        Raises `SetupError`, at the latest after the last part, if the file no longer holds this bag.
        """
        changed = SetupError(f"{self.file} has been moved, replaced or deleted; open the features again")
        row_bytes = 4 * self.width
        step, end = max(_BYTES_AT_ONCE // row_bytes, 1) * row_bytes, self.offset + self.tiles * row_bytes
        for start in range(self.offset, end, step):
            size = min(step, end - start)
            try:
                content = self.file.read_range(start, start + size)
            except MissingError:
                raise changed from None
            if len(content) != size:
                raise changed
            yield np.frombuffer(content, "<f4").reshape(-1, self.width)
        if not self._is_in_place():
            raise changed

    def features(self) -> NDArray[np.float32]:
        """Return all features, as a (tiles, width) array."""
        features, done = np.empty((self.tiles, self.width), np.float32), 0
        for part in self.parts():
            features[done : done + len(part)] = part
            done += len(part)
        return features

    def _is_in_place(self) -> bool:
        """Return whether the file still holds this bag. After two slides swap names, it may hold another."""
        if not (entry := self.file.entry()):
            return False
        now = self if file_version(entry) == self.version else Bag.read(entry)
        return bool(now and (now.digest, now.offset, now.width) == (self.digest, self.offset, self.width))


def file_version(entry: Entry) -> str:
    """Return a text that changes whenever a file's content does, even if another file is moved over it."""
    return f"{entry.version}-{entry.ctime}"


@dataclass(frozen=True)
class Coordinates:
    """The positions of a slide's tiles, from which each layout's `coords` and attributes are derived."""

    record: Record
    positions: TilePositions
    overlap: int
    """The overlap of neighbouring tiles, in the tiles' own pixels."""

    def for_trident(self) -> tuple[NDArray[Any], Attributes]:
        """Return the (n, 2) corners in pixels of the source's level 0, and TRIDENT's attributes."""
        slide, tiles = self.record, self.positions
        span = round(tiles.span * slide.downsample)
        # TRIDENT finds a tile's extent from the ratio of the magnifications, so only the first is nominal.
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
        """Return the (n, 2) corners in µm, and STAMP's attributes."""
        mpp, tiles = self.record.mpp, self.positions
        if not mpp:
            raise UnreadableError("STAMP needs its scale; give its mpp in the table of `stainops run`")
        attributes = {"unit": "um", "tile_size_um": tiles.span * mpp, "tile_size_px": tiles.size}
        return (tiles.xy * mpp).astype(np.float32), attributes | {"feat_type": "tile"}


def write_bag(
    target: Location,
    layout: BagLayout,
    provenance: BagProvenance,
    coordinates: Coordinates,
    width: int,
    rows: Iterable[NDArray[np.float32]],
) -> None:
    """Write a bag atomically. `rows` yields the features in (n, width) parts, which are streamed to disk."""
    coords, of_layout = coordinates.for_trident() if layout == "trident" else coordinates.for_stamp()
    attributes: dict[str, dict[str, Any]] = {
        "/": asdict(provenance) | {"source_key": coordinates.record.source_key},
        _FEATURES_DATASET[layout]: {"encoder": provenance.extractor},
        "coords": {},
    }
    attributes["coords" if layout == "trident" else "/"].update(of_layout)
    _write(target, layout, coords, attributes, width, rows)


def copy_bag(bag: Bag, entry: Entry, target: Location, slide_id: str) -> None:
    """Copy a bag under another slide ID. The header is composed afresh, so no byte of the old name stays."""
    import h5py

    with h5py.File(HeaderFile(entry)) as file:
        coords = file["coords"][:]
        attributes = {name: dict(file[name].attrs) for name in ("/", _FEATURES_DATASET[bag.layout], "coords")}
    for values in attributes.values():
        if "name" in values:
            values["name"] = PurePosixPath(slide_id).stem
    _write(target, bag.layout, coords, attributes, bag.width, bag.parts())


def _write(
    target: Location,
    layout: BagLayout,
    coords: NDArray[Any],
    attributes: Mapping[str, Attributes],
    width: int,
    rows: Iterable[NDArray[np.float32]],
) -> None:
    import h5py

    with h5py.File(header := io.BytesIO(), "w") as bag:
        features = bag.create_dataset(_FEATURES_DATASET[layout], (len(coords), width), "<f4")
        corners = bag.create_dataset("coords", coords.shape, coords.dtype)
        for name, values in attributes.items():
            bag[name].attrs.update(values)
        corners[:] = coords
        features[0] = 0  # HDF5 now gives the features their place, after all else, and does not fill it.
        bag.flush()
        offset, size = features.id.get_offset(), bag.id.get_filesize()
    with local_staging_path(target) as path, path.open("wb") as file:
        file.write(header.getvalue())
        file.truncate(size)
        file.seek(offset)
        done = 0
        for part in rows:
            file.write(np.ascontiguousarray(part, "<f4").data)
            done += len(part)
        if done != len(coords) or file.tell() != offset + 4 * width * done:
            raise UnreadableError(
                f"the encoder did not give {width} features for each of {len(coords)} tiles"
            )
