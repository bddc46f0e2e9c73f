"""Prepare a new slide exactly as the training set was prepared, in this process and without the dataset."""

import logging
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

from pydantic import ValidationError

from stainops.api import slide_files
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
from stainops.tiles.bags.encoder_record import EncoderRecord
from stainops.tiles.bags.recipe import FeatureRecipe
from stainops.tiles.cutting import cut_slide
from stainops.tiles.grid import TilePositions
from stainops.tiles.index import IndexReader, index_file, limits_filter
from stainops.tiles.options import Tiling
from stainops.training.augmentation import StainJitter
from stainops.training.slide_tiles import SlideTiles, TileOutput, image_for_output

if TYPE_CHECKING:
    from stainops.training.torch_normalizer import TorchNormalizer

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1 << 20


class Preprocessor(Frozen):
    """A dataset's recipe, reference and tile options, saved as one small JSON file beside a model.

    It turns a new slide into the tiles that the slide would have had in that dataset. Make one with
    `from_dataset` or `load`.

    Attributes:
        dataset: The dataset's recipe and reference, without any slide's name or path.
        tiling: The size and scale of tiles, and the limits on their scores.
        encoder: The record of the encoder that made the training features, if `features` was given.
            `stainops.load_encoder(preprocessor)` loads it.
        pixels: The `--pixels` of those features, which `tiles` gives by default.
        software: The release of stainops that made it.

    Example:
        >>> stainops.Preprocessor.from_dataset("demo").save("preprocessor.json")
        >>> preprocessor = stainops.Preprocessor.load("preprocessor.json")
        >>> tiles = preprocessor.tiles("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> images = next(tiles.batches(4))
        >>> images.shape, images.dtype
        ((4, 3, 224, 224), dtype('uint8'))
    """

    dataset: Manifest
    tiling: Tiling
    encoder: EncoderRecord | None = None
    pixels: TileOutput = "normalized"
    software: str = SOFTWARE

    @classmethod
    def from_dataset(
        cls, dest: str | os.PathLike[str], name: str | None = None, *, features: str | None = None
    ) -> Self:
        """Return the preprocessor of a dataset and its tile index.

        Args:
            dest: The dataset's path or URL.
            name: The name of a frozen index whose tile options to take, instead of the default index's.
            features: The name of a folder of features, whose tile options and encoder to take.

        Raises:
            SetupError: The dataset or the index is missing, or the index does not record its options.
        """
        dataset = Dataset.open(dest)
        if name and features:
            raise SetupError("give the name of an index or of features, not both")
        made = _made_with(dataset, features) if features else None
        # The saved file may leave the hospital, so it must name no slide and no path.
        recipe = dataset.manifest.settings.replace(reference=None)
        if dataset.manifest.prior:
            recipe = recipe.replace(prior="given.json")
        return cls(
            dataset=dataset.manifest.replace(
                settings=recipe, reference_origin="the dataset", patches=None, group_patches=None
            ),
            tiling=Tiling.checked(**made.tiling) if made else _tiling_of_index(dataset, name),
            encoder=made.used if made else None,
            pixels=cast(TileOutput, made.pixels) if made else "normalized",
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this preprocessor as a JSON file.

        Args:
            path: The file's path or URL. An existing file is replaced.
        """
        Location.parse(path, "dest").write(self.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the preprocessor in a file that `save` wrote, with a warning if another release wrote it.

        Args:
            path: The file's path or URL.

        Raises:
            SetupError: The file is missing, or is not a preprocessor that this release can read.
        """
        file = Location.parse(path, "dest")
        if (entry := file.entry()) is None:
            raise SetupError(f"there is no {file}")
        try:
            loaded = cls.model_validate_json(file.read() if entry.size <= _MAX_FILE_BYTES else b"")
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
        output: TileOutput | None = None,
        mpp: float | None = None,
        accept: bool = False,
    ) -> SlideTiles:
        """Fit a slide, and return the tiles that a `TileDataset` would serve of it, in the same order.

        A doubt about the slide's stain that is too small to reject it is logged as a warning.

        Args:
            url: The slide's path or URL.
            output: What an image holds, as for `TileDataset`. The default is `pixels`.
            mpp: The slide's µm per pixel, where its file does not say.
            accept: Take a slide that would be rejected as blank or not H&E.

        Returns:
            A sequence of (image, -100) that computes each image when it is asked for. An image is
            (c, size, size): uint8 RGB, or float32 concentrations. The sequence also has `tile(i)`,
            `batches(n)` and the slide's `record`.

        Raises:
            RejectedError: The slide is blank, or is not H&E.
            UnreadableError: The slide cannot be read, or cannot be cut at the training set's scale.
            SetupError: There is no such slide, or `output` or `mpp` is invalid.
        """
        output = output or self.pixels
        image_for_output(output)  # This rejects a bad output before the slow fit.
        if mpp is not None and not 0 < mpp < math.inf:
            raise SetupError(f"mpp must be a positive number of µm per pixel, not {mpp}")
        files = slide_files(location := Location.parse(url))
        tiling = self.tiling if self.tiling.min_sharpness else self.tiling.replace(focus_samples=0)
        try:
            plan, assessment = plan_slide(
                open_slide(files, mpp), _placeholder_record(location, files), self.dataset, accept=accept
            )
            slide = SourcePixels(plan, self.dataset.colour_map(plan.profile))
            # Round the masks as storing them would, because that can decide whether a tile is kept.
            masks = decode_masks(encode_masks(assessment.survey, plan.record.width))
            tiles, span = cut_slide(slide, masks, tiling)
            tiles = tiles.filter(limits_filter(tiling))
        except (RejectedError, UnreadableError) as error:
            error.args = (f"{location}: {error}",)
            raise
        (doubt,) = stain_doubts([location.name], [assessment.stain_evidence], [None])
        if doubt and not accept:
            log.warning("A run would hold %s out of training, as %s", location, doubt)
        return SlideTiles(slide, TilePositions.from_table(tiles, span, tiling.size), output)

    def module(self, augment: bool | StainJitter = False) -> "TorchNormalizer":
        """Return a torch module that normalises batches to the dataset's reference. This imports torch.

        Args:
            augment: Whether to jitter the stains in training mode, or the `StainJitter` to do it with.

        Returns:
            A module without parameters. Called with (n, 3, y, x) uint8 RGB and the profile of its slide,
            it returns a tensor of the same shape, dtype and device.
        """
        from stainops.training.torch_normalizer import TorchNormalizer

        return TorchNormalizer(self.dataset.reference, self.dataset.settings.match, augment)


def _tiling_of_index(dataset: Dataset, name: str | None) -> Tiling:
    index = IndexReader(index_file(dataset.root, name))
    if index.provenance is None:
        raise SetupError(
            f"{index.name} does not record its options; run `stainops tiles` again: the splits stay"
        )
    return Tiling.part_of(index.provenance.options)


def _made_with(dataset: Dataset, features: str) -> FeatureRecipe:
    """Return the recipe of a folder of features, or raise if it does not record their encoder and tiling."""
    recipe = FeatureRecipe.read(folder := dataset.root / f"features/{features}")
    if not recipe:
        raise SetupError(f"there are no features at {folder}; `stainops embed` writes them")
    if not recipe.used or "mpp" not in recipe.tiling:
        raise SetupError(f"{folder} does not record how it was made; leave out `features`, or embed again")
    return recipe


def _placeholder_record(location: Location, files: Sequence[Entry]) -> Record:
    """Return the record from which `plan_slide` starts, for a slide that belongs to no dataset."""
    return Record(
        slide_id=location.name,
        key=location.url,
        source_key=location.url,
        status="rejected",
        source=location.url,
        source_version=files[0].version,
        fitted_version=files[0].version,
        source_files=tuple(map(SourceFile.of, files)),
        software=SOFTWARE,
        format_version=FORMAT_VERSION,
    )
