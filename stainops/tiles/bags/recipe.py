"""How the bags of one folder were made, as its features.json records, and whether an index is cut alike."""

from collections.abc import Collection
from typing import Any, Self

from pydantic import ValidationError

from stainops.digests import digest
from stainops.errors import SetupError
from stainops.models import Frozen
from stainops.storage import Location
from stainops.store.tables import SlideRow
from stainops.tiles.bags.encoder_record import EncoderRecord
from stainops.tiles.bags.files import BagProvenance
from stainops.tiles.grid import cuts_alike
from stainops.tiles.index import IndexReader
from stainops.tiles.options import BagLayout, Tiling

RECIPE_FILE = "features.json"


class FeatureRecipe(Frozen):
    """The content of features.json. It names no slide or patient, so `stainops forget` leaves it alone."""

    encoder: str
    revision: str
    pixels: str
    layout: BagLayout
    index: str
    """The path of the tile index within DEST."""
    index_made: str | None = None
    tiling: dict[str, Any] = {}
    """The options of `stainops tiles` that decide which tiles a slide gives, as far as they are known."""
    options: dict[str, Any] = {}
    """The options that `stainops embed` was given for this folder."""
    used: EncoderRecord | None = None
    """How the encoder was run. It is None until it has run, and in the folders of format 2."""
    software: str = ""

    @classmethod
    def read(cls, folder: Location) -> Self | None:
        file = folder / RECIPE_FILE
        try:
            return cls.model_validate_json(content) if (content := file.read_if_present()) else None
        except ValidationError:
            raise SetupError(
                f"{file} is damaged; delete it, and `stainops embed` will keep the bags"
            ) from None

    def write(self, folder: Location) -> None:
        if FeatureRecipe.read(folder) != self:
            (folder / RECIPE_FILE).write(self.model_dump_json(indent=2).encode())

    @property
    def overlap(self) -> int:
        """The overlap of neighbouring tiles, in the tiles' own pixels."""
        return max(self.tiling["size"] - self.tiling["stride"], 0) if self.tiling.get("stride") else 0

    def digest(self, slide: SlideRow, positions: str) -> str:
        """Return the digest of all inputs to a slide's bag, given that of its tiles' `positions`."""
        # `lab_after` is included because it changes with the reference.
        colours = None if self.pixels == "raw" else slide.lab_after
        parts = self.revision, self.pixels, self.overlap, positions, slide.mpp, colours
        return digest(parts, "sha256")[:32]

    def provenance(self, bag_digest: str, input_size: int) -> BagProvenance:
        return BagProvenance(self.encoder, self.revision, self.pixels, self.index, input_size, bag_digest)

    def options_to_restore(self, tiling: dict[str, Any], scales: Collection[float]) -> dict[str, Any]:
        """Return the options of `stainops tiles` that turn `tiling` into this one, or none if they are alike.

        `scales` are those of the slides. The scale that `tiles` chooses moves a little as slides arrive, and
        that does not count unless it changes a slide's tiles.
        """
        ours = self.tiling
        changed = {name: ours[name] for name in ours if name in tiling and ours[name] != tiling[name]}
        if not ours.get("min_sharpness"):
            changed.pop("focus_samples", None)
            changed.pop("focus_search", None)
        if "stride" in changed:
            changed["stride"] = ours["stride"] or ours["size"]
            if changed["stride"] == (tiling["stride"] or ours["size"]):
                del changed["stride"]
        if "mpp" in changed and all(cuts_alike(s, ours["size"], ours["mpp"], tiling["mpp"]) for s in scales):
            del changed["mpp"]
        return changed


def tiling_of(index: IndexReader) -> dict[str, Any]:
    """Return the options that an index was cut with. One that does not record them shows only its size."""
    if index.provenance:
        return index.provenance.options.model_dump(include=set(Tiling.model_fields))
    first = next(index.batches(["size"]), None)
    return {"size": first["size"][0].as_py()} if first else {}
