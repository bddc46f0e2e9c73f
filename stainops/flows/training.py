"""The flow's last two stages: the tile index, and features. Each returns why any slide failed."""

import logging

from stainops.errors import SetupError
from stainops.pipeline.embedding import embed
from stainops.settings import Computing, Settings
from stainops.storage import Location
from stainops.training.features.options import FeatureOptions
from stainops.training.index import write_tiles
from stainops.training.options import TileOptions
from stainops.training.table import IndexReader, index_file

log = logging.getLogger(__name__)


def update_index(dest: str, changes: TileOptions | None) -> dict[str, str]:
    """With the options that it was last made with, its scale among them, so that old bags stay good."""
    file, options = index_file(Location.parse(dest, "dest")), {}
    if file.entry():
        if not (earlier := IndexReader(file).provenance):
            raise SetupError(f"{file} does not say how it was made; run `stainops tiles` once")
        options = earlier.options.model_dump(exclude={"reshuffle"})
    result = write_tiles(dest, **options | (changes.model_dump(exclude_unset=True) if changes else {}))
    for notice in result.notices:
        log.warning("%s", notice)
    log.info("%d tiles of %d slides are indexed", result.tiles.total(), result.slides)
    return result.failures


def update_features(dest: str, features: FeatureOptions, settings: Settings) -> dict[str, str]:
    result = embed(dest, **dict(features), **settings.model_dump(include=set(Computing.model_fields)))
    log.info("%s", result.headline)
    return result.failures
