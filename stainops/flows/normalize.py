"""The Prefect flow that runs the pipeline, and then optionally updates the tile index and the features.

Each stage is one Prefect task. There is never a task for each slide or tile.
"""

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, State, flow, get_client, task
from prefect.context import FlowRunContext
from prefect.states import Failed

from stainops.errors import SetupError, StainopsError, counted
from stainops.features.embed import embed
from stainops.features.options import FeatureOptions
from stainops.flows.credentials import PlainFeatures, PlainSettings, PlainTiles, PlainUrl, refuse_credentials
from stainops.flows.reporting import describe_failures, final_state, log_to_prefect, publish
from stainops.pipeline.run import Run
from stainops.report.refresh import write_tiles
from stainops.settings import Computing, Settings
from stainops.storage import Location
from stainops.tiles.index import IndexReader, index_file
from stainops.tiles.options import TileOptions

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULTS = Settings()


class _CredentialCheckingFlow(Flow[P, T]):
    """A flow that refuses credentials in its parameters before Prefect stores them.

    When a flow is called from Python, Prefect stores its parameters first and validates them afterwards.
    """

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        serialized = super().serialize_parameters(parameters)
        refuse_credentials(serialized)
        return serialized

    def with_options(self, **options: Any) -> Flow[P, T]:
        return _check_credentials(super().with_options(**options))


def _check_credentials(prefect_flow: Flow[P, T]) -> Flow[P, T]:
    """Make an existing flow refuse credentials in its parameters, and return it."""
    prefect_flow.__class__ = _CredentialCheckingFlow
    return prefect_flow


@_check_credentials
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
        settings: The options of `stainops run`. Any that are left out keep the deployment's values.
        tiles: If given, the tile index is updated afterwards. These options override its previous ones.
        features: If given, the tile index and then the features are updated, with these options of
            `stainops embed`.

    Example:
        >>> normalize_archive("s3://slides", "s3://datasets/main", {"mpp": 0.5})
    """
    try:
        settings = _merge_with_deployed(settings)
        with log_to_prefect(), Run(source, dest, settings, wait=True) as run:
            _run_stage("discover", run.discover)
            _run_stage("estimate and apply", run.process)
            summary = _run_stage("summarize", run.summarize)
    except StainopsError as error:
        return Failed(name="CouldNotStart" if isinstance(error, SetupError) else "Failed", message=str(error))
    publish(summary, dest)
    errors: list[str] = []
    try:
        with log_to_prefect():
            if summary.overall and (tiles or features):
                failures = _run_stage("tiles", lambda: _update_index(dest, tiles, settings))
                errors += describe_failures("tiles", failures)
            if summary.overall and features:
                failures = _run_stage("embed", lambda: _update_features(dest, features, settings))
                errors += describe_failures("features", failures)
    except StainopsError as error:
        errors.append(str(error))
    return final_state(summary, errors)


def _merge_with_deployed(settings: Settings) -> Settings:
    """Return the settings of this run, with the deployment's values for the fields that it leaves unset.

    Prefect itself replaces a deployment's parameter as a whole, even if a run gives only one of its fields.
    """
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return settings
    with get_client(sync_client=True) as client:
        deployed = client.read_deployment(context.flow_run.deployment_id).parameters.get("settings", {})
    return Settings.checked(**deployed | settings.model_dump(exclude_unset=True))


def _run_stage(name: str, work: Callable[[], T]) -> T:
    """Run `work` as a Prefect task called `name`, and return its result.

    Data reaches a stage through a closure, because Prefect would inspect arguments slide by slide.
    """

    @task(name=name, persist_result=False)
    def stage() -> T:
        return work()

    return stage()


def _update_index(dest: str, changes: TileOptions | None, settings: Settings) -> dict[str, str]:
    """Rewrite the tile index, and return the reason for each slide that failed, by slide ID.

    The index keeps its options except for `changes`. It also keeps a scale that was chosen for it, so that
    existing bags stay valid, and its tables are read again, so that new slides get their rows.
    """
    file, options = index_file(Location.parse(dest, "dest")), {}
    if file.entry():
        if not (earlier := (index := IndexReader(file)).provenance):
            raise SetupError(f"{file} does not record its options; run `stainops tiles` once")
        options = earlier.options.model_dump(include={"table"} if index.is_of_patches() else {"table", "mpp"})
    options |= settings.model_dump(include=set(Computing.model_fields))
    result = write_tiles(dest, **options | (changes.model_dump(exclude_unset=True) if changes else {}))
    for line in result.understood:
        log.info("%s", line)
    for notice in result.notices:
        log.warning("%s", notice)
    tiles = counted(result.tiles.total(), "tiles", f"of {counted(result.slides, 'slides')} [is|are] indexed")
    log.info("%s, with %s", tiles, result.options)
    return result.failures


def _update_features(dest: str, features: FeatureOptions, settings: Settings) -> dict[str, str]:
    """Embed the indexed tiles, and return the reason for each slide that failed, by slide ID."""
    computing = settings.model_dump(include=set(Computing.model_fields))
    result = embed(dest, **features.model_dump(exclude_unset=True), **computing)
    log.info("Options in force: %s", result.options)
    log.info("%s", result.headline)
    return result.failures
