"""Treat a new slide as the training set was treated, in this process and without the dataset."""

import logging
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from pydantic import ValidationError

from stainops.api import slide_files
from stainops.archive.cohort.naming_rules import UNKNOWN_CENTRE
from stainops.errors import RejectedError, SetupError, UnreadableError
from stainops.models import Frozen
from stainops.slides.opening import open_slide
from stainops.slides.stain_check import stain_doubts
from stainops.storage import Entry, Location
from stainops.store.dataset import FORMAT_VERSION, Dataset, Manifest
from stainops.store.images.reading import SourcePixels
from stainops.store.masks import decode_masks, encode_masks
from stainops.store.planning import plan_slide
from stainops.store.records import SOFTWARE, Record, SourceFile
from stainops.tiles.cutting import cut
from stainops.tiles.index import IndexReader, index_file
from stainops.tiles.options import Tiling
from stainops.training.augmentation import StainJitter
from stainops.training.slide_tiles import Positions, SlideTiles, TileOutput, readable

if TYPE_CHECKING:
    from stainops.training.torch_normalizer import TorchNormalizer

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 20


class Preprocessor(Frozen):
    """A dataset's recipe, reference and tile options: one small JSON file that travels with a model.

    stainops.Preprocessor.from_dataset("demo").save("preprocessor.json")
    for images in stainops.Preprocessor.load("preprocessor.json").tiles("new.svs").batches(64):
        ...  # (64, 3, size, size) uint8
    """

    dataset: Manifest
    tiling: Tiling
    software: str = SOFTWARE

    @classmethod
    def from_dataset(cls, dest: str | os.PathLike[str], name: str | None = None) -> Self:
        """From the dataset at a path or URL, and its tile index: the frozen one of that `name`, if given."""
        dataset = Dataset.open(dest)
        index = IndexReader(index_file(dataset.root, name))
        if index.provenance is None:
            raise SetupError(
                f"{index.name} does not record its options; run `stainops tiles` again: the splits stay"
            )
        # The file leaves the hospital, so it names no slide and no path.
        recipe = dataset.manifest.settings.replace(reference=None)
        if dataset.manifest.prior:
            recipe = recipe.replace(prior="given.json")
        return cls(
            dataset=dataset.manifest.replace(settings=recipe, reference_origin="the dataset"),
            tiling=Tiling(**index.provenance.options.model_dump(include=set(Tiling.model_fields))),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        Location.parse(path, "dest").write(self.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        file = Location.parse(path, "dest")
        if (entry := file.entry()) is None:
            raise SetupError(f"there is no {file}")
        try:
            loaded = cls.model_validate_json(file.read() if entry.size <= _MAX_BYTES else b"")
        except ValidationError:
            raise SetupError(f"{file} is not a preprocessor, or is one of a newer stainops") from None
        if loaded.software != SOFTWARE:
            log.warning(
                "%s was saved by %s, whose tiles may differ from this release's", file, loaded.software
            )
        return loaded

    def tiles(
        self,
        url: str | os.PathLike[str],
        *,
        output: TileOutput = "normalized",
        mpp: float | None = None,
        accept: bool = False,
    ) -> SlideTiles:
        """Fit the slide at a path or URL, and give the items that `TileDataset` would, in its order.

        Each is (image, -100), and is computed when it is asked for. The result also has `tile(i)`,
        `batches(size)` and the slide's `record`. `output` is as for `TileDataset`. `mpp` is the slide's µm
        per pixel, where its file does not say. A slide that is blank or not H&E raises `RejectedError`,
        unless `accept` overrules that; a lesser doubt about its stain is logged as a warning.
        """
        readable(output)  # refused before the fit
        if mpp is not None and not 0 < mpp < math.inf:
            raise SetupError(f"mpp must be a positive number of µm per pixel, not {mpp}")
        files = slide_files(location := Location.parse(url))
        tiling = self.tiling if self.tiling.min_sharpness else self.tiling.replace(focus_samples=0)
        try:
            plan, assessment = plan_slide(
                open_slide(files, mpp), _unfitted(location, files), self.dataset, accept=accept
            )
            slide = SourcePixels(plan, self.dataset.colour_map(plan.profile))
            # The masks are rounded as they are stored, which can decide whether a tile is in.
            masks = decode_masks(encode_masks(assessment.survey, plan.record.width))
            tiles, span = cut(slide, masks, tiling)
        except (RejectedError, UnreadableError) as error:
            error.args = (f"{location}: {error}",)
            raise
        (doubt,) = stain_doubts([location.name], [UNKNOWN_CENTRE], [assessment.stain_evidence], [None])
        if doubt and not accept:
            log.warning("A run would hold %s out of training, as %s", location, doubt)
        return SlideTiles(slide, Positions.of(tiles, span, tiling.size), output)

    def module(self, augment: bool | StainJitter = False) -> "TorchNormalizer":
        """A torch module that normalises batches to this reference, and augments them while it trains."""
        from stainops.training.torch_normalizer import TorchNormalizer

        return TorchNormalizer(self.dataset.reference, self.dataset.settings.match, augment)


def _unfitted(location: Location, files: Sequence[Entry]) -> Record:
    return Record(
        slide_id=location.name,
        key=location.url,
        centre=UNKNOWN_CENTRE,
        status="rejected",
        source=location.url,
        source_version=files[0].version,
        fitted_version=files[0].version,
        source_files=tuple(map(SourceFile.of, files)),
        software=SOFTWARE,
        format_version=FORMAT_VERSION,
    )
