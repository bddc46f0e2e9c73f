"""A set of features, DEST/features/NAME: the bags that one encoder made of one index, and how."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from stainops.errors import SetupError
from stainops.models import Frozen
from stainops.storage import PARTIAL_SUFFIX, Location
from stainops.store.records import SOFTWARE
from stainops.store.tables import SlideRow
from stainops.training.features.bags import Bag, BagFacts
from stainops.training.features.encoders import Encoder, Hub, find_encoder
from stainops.training.features.options import BagLayout, EncoderInput, FeatureOptions
from stainops.training.options import Tiling
from stainops.training.slide_tiles import Positions
from stainops.training.table import IndexReader, index_file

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
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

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
