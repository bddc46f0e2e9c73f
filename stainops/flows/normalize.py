"""The main job as a Prefect flow: one task for each stage, never one for each slide or tile.

The flow's last two stages: the tile index, and features. Each returns why any slide failed.
"""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, State, flow, get_client, task
from prefect.context import FlowRunContext
from prefect.states import Failed

from stainops.errors import SetupError, StainopsError
from stainops.features.embed import embed
from stainops.features.options import FeatureOptions
from stainops.flows.credentials import PlainFeatures, PlainSettings, PlainTiles, PlainUrl, refuse_credentials
from stainops.flows.reporting import causes, final_state, logging_to_prefect, publish
from stainops.pipeline.run import Run
from stainops.settings import Computing, Settings
from stainops.storage import Location
from stainops.tiles.index import IndexReader, index_file
from stainops.tiles.indexer import write_tiles
from stainops.tiles.options import TileOptions

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULTS = Settings()


class _Guarded(Flow[P, T]):
    """Called from Python, Prefect stores a flow's parameters first and validates them afterwards."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        serialized = super().serialize_parameters(parameters)
        refuse_credentials(serialized)
        return serialized

    def with_options(self, **options: Any) -> Flow[P, T]:
        return _guarded(super().with_options(**options))


def _guarded(plain: Flow[P, T]) -> Flow[P, T]:
    plain.__class__ = _Guarded
    return plain


@_guarded
@flow(name="stainops", persist_result=False)
def normalize_archive(
    source: PlainUrl,
    dest: PlainUrl,
    settings: PlainSettings = _DEFAULTS,
    tiles: PlainTiles = None,
    features: PlainFeatures = None,
) -> State[Any]:
    """Separate and normalise the new and changed slides of an archive.

    Args:
        source: A folder, prefix or single slide. Credentials belong in the worker's environment.
        dest: The dataset to create or add to.
        settings: The options of `stainops run`. Those left out are the deployment's.
        tiles: If given, the tile index is then written again, as before but for these options.
        features: If given, so is the index, and then features, with these options of `stainops embed`.

    Example:
        >>> normalize_archive("s3://slides", "s3://datasets/main", {"mpp": 0.5})
    """
    try:
        settings = _over_deployed(settings)
        with logging_to_prefect(), Run(source, dest, settings, wait=True) as run:
            _stage("discover", run.discover)
            _stage("estimate and apply", run.process)
            summary = _stage("summarize", run.summarize)
    except StainopsError as error:
        return Failed(name="CouldNotStart" if isinstance(error, SetupError) else "Failed", message=str(error))
    publish(summary, dest)
    faults: list[str] = []
    try:
        with logging_to_prefect():
            if summary.overall and (tiles or features):
                faults += causes("tiles", _stage("tiles", lambda: update_index(dest, tiles)))
            if summary.overall and features:
                faults += causes(
                    "features", _stage("embed", lambda: update_features(dest, features, settings))
                )
    except StainopsError as error:
        faults.append(str(error))
    return final_state(summary, faults)


def _over_deployed(settings: Settings) -> Settings:
    """Prefect replaces a deployment's parameter as a whole, though a run may give only one of its fields."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return settings
    with get_client(sync_client=True) as client:
        deployed = client.read_deployment(context.flow_run.deployment_id).parameters.get("settings", {})
    return Settings.checked(**deployed | settings.model_dump(exclude_unset=True))


def _stage(name: str, work: Callable[[], T]) -> T:
    """Stages share their data by closure: Prefect would walk through arguments, slide by slide."""

    @task(name=name, persist_result=False)
    def stage() -> T:
        return work()

    return stage()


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
