"""A bag: one slide's features in an h5 file, laid out as TRIDENT or STAMP reads it.

A set of features, DEST/features/NAME: the bags that one encoder made of one index, and how.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import PurePosixPath
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from stainops.digests import digest
from stainops.errors import SetupError, UnreadableError
from stainops.features.encoders import Encoder, Hub, find_encoder
from stainops.features.options import BagLayout, EncoderInput, FeatureOptions
from stainops.formats.header_file import HeaderFile
from stainops.models import Frozen
from stainops.storage import PARTIAL_SUFFIX, Entry, Location, written_locally
from stainops.store.records import SOFTWARE, Record
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, index_file
from stainops.tiles.options import Tiling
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


_FILE = "features.json"
_USUAL = ("normalized", "trident")


class FeatureRecipe(Frozen):
    """features.json. It names no slide or patient, so `stainops forget` has only bags to delete."""

    encoder: str
    revision: str
    pixels: EncoderInput
    layout: BagLayout
    index: str
    """Its path in DEST."""
    index_made: str | None = None
    tiling: dict[str, Any] = {}
    software: str = ""

    @classmethod
    def read(cls, file: Location) -> Self | None:
        try:
            return cls.model_validate_json(content) if (content := file.read_if_present()) else None
        except ValidationError:
            raise SetupError(f"{file} is damaged; delete it, and the bags that fit will be kept") from None

    @property
    def overlap(self) -> int:
        return max(self.tiling["size"] - self.tiling["stride"], 0) if self.tiling.get("stride") else 0

    def digest(self, slide: SlideRow, positions: Positions) -> str:
        """Of all that decides a slide's bag, but for its name. `lab_after` changes with the reference."""
        colours = slide.lab_after if self.pixels == "normalized" else None
        parts = self.revision, self.pixels, self.overlap, positions.digest(slide.key), slide.mpp, colours
        return digest(parts, "sha256")[:32]

    def facts(self, slide: SlideRow, positions: Positions, side: int) -> BagFacts:
        return BagFacts(
            self.encoder, self.revision, self.pixels, self.index, side, self.digest(slide, positions)
        )


@dataclass(frozen=True)
class FeatureSet:
    folder: Location
    origin: FeatureRecipe
    encoder: Encoder
    index: IndexReader

    @classmethod
    def open(cls, root: Location, name: str, options: FeatureOptions) -> Self:
        """Raises rather than mix two kinds of features in one folder. Nothing is written."""
        folder = root / f"features/{name}"
        earlier = FeatureRecipe.read(folder / _FILE)
        file = _index_for(root, options, earlier)
        index, encoder = IndexReader(file), find_encoder(options.encoder)
        is_same = earlier and isinstance(encoder, Hub) and earlier.encoder == encoder.name
        encoder = encoder.pinned(earlier.revision if earlier and is_same else None)
        made = index.provenance
        origin = FeatureRecipe(
            encoder=encoder.name,
            revision=str(encoder.revision),
            pixels=options.pixels,
            layout=options.layout,
            index=str(file.key_under(root)),
            index_made=made.made if made else None,
            tiling=made.options.model_dump(include=set(Tiling.model_fields)) if made else {},
            software=SOFTWARE,
        )
        if earlier and (difference := _difference(earlier, origin)):
            raise SetupError(f"{folder} was made with {difference}; give another --name, or delete it")
        return cls(folder, origin, encoder, index)

    def save(self) -> None:
        if FeatureRecipe.read(self.folder / _FILE) != self.origin:
            (self.folder / _FILE).write(self.origin.model_dump_json(indent=2).encode())

    def file(self, slide_id: str) -> Location:
        return self.folder / f"{slide_id}.h5"

    @property
    def is_frozen(self) -> bool:
        return self.origin.index.startswith("tiles/")

    def partials(self) -> list[Location]:
        """What killed writers have left."""
        return [
            entry.location for entry in self.folder.entries() if entry.location.name.endswith(PARTIAL_SUFFIX)
        ]

    def bags(self) -> dict[Location, Bag]:
        """Those that are whole."""
        entries = [entry for entry in self.folder.entries() if entry.location.name.endswith(".h5")]
        bags = self.folder.each(lambda entry: Bag.at(entry, self.origin.layout), entries)
        if not (all(bags) or (self.folder / _FILE).entry()):
            raise SetupError(f"{self.folder} holds h5 files of another kind; give another --name")
        return {bag.file: bag for bag in bags if bag}


def name_of_set(options: FeatureOptions) -> str:
    """Unless given, the encoder's, and then whatever else is not the default."""
    unusual = [v for v in (options.index, options.pixels, options.layout) if v not in (None, *_USUAL)]
    short = re.sub(r"[^\w.-]+", "-", find_encoder(options.encoder).short_name).strip(".-")[:60]
    return options.name or "-".join([short or "encoder", *map(str, unusual)])


def _index_for(root: Location, options: FeatureOptions, earlier: FeatureRecipe | None) -> Location:
    """Unless told, a set keeps to its index. A new one that is named after a frozen index takes that."""
    if options.index:
        return index_file(root, options.index)
    if earlier:
        return root / earlier.index
    return namesake if (namesake := index_file(root, options.name)).entry() else index_file(root)


def _difference(earlier: FeatureRecipe, now: FeatureRecipe) -> str | None:
    if earlier.revision != now.revision:  # the same weights may have moved to another folder
        return f"{earlier.encoder} at revision {earlier.revision}, not {now.encoder} at {now.revision}"
    for field in ("pixels", "layout", "index"):
        if getattr(earlier, field) != getattr(now, field):
            return f"the {field} {getattr(earlier, field)}, not {getattr(now, field)}"
    return None
