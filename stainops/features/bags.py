"""Feature sets and their bags, as stored in DEST/features/NAME.

A bag is an h5 file with the features of one slide's tiles, laid out as TRIDENT or STAMP reads it. A feature
set is a folder of the bags that one encoder made from one tile index. Its features.json, the
`FeatureRecipe`, records how they were made, so that different features are never mixed in one folder.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import PurePosixPath
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from stainops.digests import digest
from stainops.errors import SetupError, UnreadableError
from stainops.features.encoders.finding import Encoder, Hub, find_encoder
from stainops.features.options import BagLayout, EncoderInput, FeatureOptions
from stainops.formats.header_file import HeaderFile
from stainops.models import Frozen
from stainops.storage import Entry, Location, is_partial, local_staging_path
from stainops.store.records import SOFTWARE, Record
from stainops.store.tables import SlideRow
from stainops.tiles.index import IndexReader, index_file
from stainops.tiles.options import Tiling
from stainops.training.slide_tiles import TilePositions

Attributes = Mapping[str, Any]

_RECIPE_FILE = "features.json"
_DEFAULTS = ("normalized", "trident")  # These options are left out of a feature set's default name.
_FEATURES_DATASET = {"trident": "features", "stamp": "feats"}
_HEADER_BYTES = 16 << 10  # The start of a bag holds everything but its arrays.
_ROWS_AT_ONCE = 1024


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
    """A complete bag in storage, with `count` tiles and `width` features for each."""

    file: Location
    provenance: BagProvenance
    count: int
    width: int
    offset: int
    """The position in the file, in bytes, at which the features start."""

    @classmethod
    def read_at(cls, entry: Entry, layout: BagLayout) -> "Bag | None":
        """Read a bag's header in one request. Return None if it is truncated, or not written by stainops."""
        import h5py

        header = HeaderFile(entry)
        # The header is fetched first, because h5py lets only one thread read at a time.
        header.read_at(0, _HEADER_BYTES)
        try:
            with h5py.File(header) as file:
                features = file[_FEATURES_DATASET[layout]]
                provenance = BagProvenance(*(file.attrs[field.name] for field in fields(BagProvenance)))
                count, width = features.shape
                return cls(entry.location, provenance, count, width, features.id.get_offset())
        except (OSError, KeyError, ValueError):
            return None

    def rows(self) -> Iterator[NDArray[np.float32]]:
        """Yield the stored features in (n, width) parts, so that a bag can be copied in little memory."""
        count, width = self.count, self.width
        for row in range(0, count, _ROWS_AT_ONCE):
            start, stop = (self.offset + 4 * width * n for n in (row, min(row + _ROWS_AT_ONCE, count)))
            yield np.frombuffer(self.file.read_range(start, stop), "<f4").reshape(-1, width)


def bag_owner(entry: Entry) -> str | None:
    """Return the source key of the slide that a bag was made from, or None if it does not say."""
    with suppress(ImportError, OSError):
        import h5py

        with h5py.File(HeaderFile(entry)) as file:
            return file.attrs.get("source_key")
    return None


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
    import h5py

    coords, attributes = coordinates.for_trident() if layout == "trident" else coordinates.for_stamp()
    with local_staging_path(target) as path, h5py.File(path, "w", locking=False) as file:
        features = file.create_dataset(_FEATURES_DATASET[layout], (len(coords), width), "<f4")
        corners = file.create_dataset("coords", coords.shape, coords.dtype)
        file.attrs.update(asdict(provenance), source_key=coordinates.record.source_key)
        features.attrs["encoder"] = provenance.extractor
        (corners if layout == "trident" else file).attrs.update(attributes)
        corners[:], done = coords, 0
        for part in rows:
            features[done : done + len(part)] = part
            done += len(part)
        if done != len(coords):
            raise UnreadableError(f"the encoder gave {done} features for {len(coords)} tiles")


class FeatureRecipe(Frozen):
    """How a feature set was made, as stored in its features.json.

    It names no slide or patient, so `stainops forget` has only bags to delete.
    """

    encoder: str
    revision: str
    pixels: EncoderInput
    layout: BagLayout
    index: str
    """The path of the tile index within DEST."""
    index_made: str | None = None
    tiling: dict[str, Any] = {}
    software: str = ""

    @classmethod
    def read(cls, file: Location) -> Self | None:
        try:
            return cls.model_validate_json(content) if (content := file.read_if_present()) else None
        except ValidationError:
            raise SetupError(f"{file} is damaged; delete it, and up-to-date bags will be kept") from None

    @property
    def overlap(self) -> int:
        return max(self.tiling["size"] - self.tiling["stride"], 0) if self.tiling.get("stride") else 0

    def digest(self, slide: SlideRow, positions: TilePositions) -> str:
        """Return the digest of all inputs to a slide's bag, except for the slide's name."""
        # `lab_after` is included because it changes with the reference.
        colours = slide.lab_after if self.pixels == "normalized" else None
        parts = self.revision, self.pixels, self.overlap, positions.digest(slide.key), slide.mpp, colours
        return digest(parts, "sha256")[:32]

    def provenance(self, slide: SlideRow, positions: TilePositions, side: int) -> BagProvenance:
        tiles = self.digest(slide, positions)
        return BagProvenance(self.encoder, self.revision, self.pixels, self.index, side, tiles)


@dataclass(frozen=True)
class FeatureSet:
    """A folder of bags, with the encoder and the tile index from which they are to be made."""

    folder: Location
    recipe: FeatureRecipe
    encoder: Encoder
    index: IndexReader

    @classmethod
    def open(cls, root: Location, name: str, options: FeatureOptions) -> Self:
        """Open a new or existing feature set, writing nothing. Raise if it holds other features."""
        folder = root / f"features/{name}"
        earlier = FeatureRecipe.read(folder / _RECIPE_FILE)
        file = _choose_index(root, options, earlier)
        index, encoder = IndexReader(file), find_encoder(options.encoder, options.weights)
        is_same_model = earlier and isinstance(encoder, Hub) and earlier.encoder == encoder.name
        encoder = encoder.pin(earlier.revision if earlier and is_same_model else None)
        indexed = index.provenance
        recipe = FeatureRecipe(
            encoder=encoder.name,
            revision=str(encoder.revision),
            pixels=options.pixels,
            layout=options.layout,
            index=str(file.path_under(root)),
            index_made=indexed.made if indexed else None,
            tiling=indexed.options.model_dump(include=set(Tiling.model_fields)) if indexed else {},
            software=SOFTWARE,
        )
        if earlier and (difference := _difference(earlier, recipe)):
            raise SetupError(f"{folder} was made with {difference}; give another --name, or delete it")
        return cls(folder, recipe, encoder, index)

    def save_recipe(self) -> None:
        if FeatureRecipe.read(self.folder / _RECIPE_FILE) != self.recipe:
            (self.folder / _RECIPE_FILE).write(self.recipe.model_dump_json(indent=2).encode())

    def file(self, slide_id: str) -> Location:
        return self.folder / f"{slide_id}.h5"

    @property
    def has_frozen_index(self) -> bool:
        return self.recipe.index.startswith("tiles/")

    def partial_files(self) -> list[Location]:
        """Return the temporary files that killed writers have left behind."""
        return [entry.location for entry in self.folder.entries() if is_partial(entry.location.name)]

    def bags(self) -> dict[Location, Bag]:
        """Return the complete bags by file. Raise if the folder seems to belong to another program."""
        entries = [entry for entry in self.folder.entries() if entry.location.name.endswith(".h5")]
        bags = self.folder.each(lambda entry: Bag.read_at(entry, self.recipe.layout), entries)
        if not (all(bags) or (self.folder / _RECIPE_FILE).entry()):
            raise SetupError(f"{self.folder} holds h5 files of another kind; give another --name")
        return {bag.file: bag for bag in bags if bag}


def feature_set_name(options: FeatureOptions) -> str:
    """Return --name, or else the encoder's name followed by any index, pixels or layout that is unusual."""
    unusual = [v for v in (options.index, options.pixels, options.layout) if v not in (None, *_DEFAULTS)]
    encoder = find_encoder(options.encoder, options.weights)
    short = re.sub(r"[^\w.-]+", "-", encoder.short_name).strip(".-")[:60]
    return options.name or "-".join([short or "encoder", *map(str, unusual)])


def _choose_index(root: Location, options: FeatureOptions, earlier: FeatureRecipe | None) -> Location:
    """Return the file of a feature set's tile index.

    In order of preference, that is --index, the index that the set was made from, a frozen index with the
    set's name, or tiles.parquet.
    """
    if options.index:
        return index_file(root, options.index)
    if earlier:
        return root / earlier.index
    return same_name if (same_name := index_file(root, options.name)).entry() else index_file(root)


def _difference(earlier: FeatureRecipe, now: FeatureRecipe) -> str | None:
    """Describe a difference between two recipes that forbids sharing a folder, or return None."""
    # The names are not compared, because the same weights may have moved to another folder.
    if earlier.revision != now.revision:
        return f"{earlier.encoder} at revision {earlier.revision}, not {now.encoder} at {now.revision}"
    for field in ("pixels", "layout", "index"):
        if getattr(earlier, field) != getattr(now, field):
            return f"the {field} {getattr(earlier, field)}, not {getattr(now, field)}"
    return None
