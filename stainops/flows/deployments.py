"""Register an archive's two deployments with a Prefect server: one scheduled, and one for runs on request."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions
from prefect.client.schemas.schedules import CronSchedule
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from stainops.digests import digest
from stainops.errors import SetupError
from stainops.flows.normalize import normalize_archive

POOL = "stainops"
_NAMING_LOCK = "stainops-naming"  # Two services that start together must not choose the same names.


class Names(NamedTuple):
    """The names of an archive's two deployments, and of the work queue that only its own worker serves."""

    scheduled: str = "scheduled"
    ad_hoc: str = "ad-hoc"
    queue: str = "default"


def register(parameters: dict[str, Any], cron: str, timezone: str) -> Names:
    """Create or update the deployments that run the flow with `parameters`, and return their names.

    infra/prefect.yaml describes the same deployments, and must be kept in step.
    """
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"--{problem['loc'][0]} cannot be {problem['input']!r}") from None
    try:
        with get_client(sync_client=True) as client:
            _create_pool_and_lock(client)
            with concurrency(_NAMING_LOCK):
                names = _choose_names(client, parameters["source"], parameters["dest"])
                _deploy(client, names, parameters, schedule)
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"cannot use Prefect: {cause}. Check PREFECT_API_URL and its login") from None
    return names


def _create_pool_and_lock(client: SyncPrefectClient) -> None:
    """Create the work pool and the naming lock, unless they exist.

    This uses the client, because `prefect work-pool create` makes the server fetch a list of worker types
    from GitHub.
    """
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    with suppress(ObjectAlreadyExists):
        client.upsert_global_concurrency_limit_by_name(_NAMING_LOCK, limit=1)


def _choose_names(client: SyncPrefectClient, source: str, dest: str) -> Names:
    """Return the names for an archive's deployments, which are the same each time that it is registered.

    The first archive on a server gets the plain names. Later ones get a suffix made from their SOURCE and
    DEST.
    """

    def archive_of(names: Names) -> tuple[str, str] | None:
        try:
            stored = client.read_deployment_by_name(f"{normalize_archive.name}/{names.scheduled}").parameters
        except ObjectNotFound:
            return None
        return stored.get("source", ""), stored.get("dest", "")

    slug = re.sub(r"[^a-z0-9]+", "-", dest.rpartition("/")[2].lower())[:40]
    suffix = f"-{slug}-{digest((source, dest), 'sha256')[:6]}"
    plain = Names()
    suffixed = Names(*(name + suffix for name in plain))
    return plain if not archive_of(suffixed) and archive_of(plain) in (None, (source, dest)) else suffixed


def _deploy(client: SyncPrefectClient, names: Names, parameters: dict[str, Any], cron: CronSchedule) -> None:
    common: dict[str, Any] = {
        "flow_id": client.create_flow_from_name(normalize_archive.name),
        "entrypoint": "stainops.flows.normalize.normalize_archive",
        "parameters": parameters,
        "parameter_openapi_schema": normalize_archive.parameters.model_dump_for_openapi(),
        "enforce_parameter_schema": True,
        "work_pool_name": POOL,
        "work_queue_name": names.queue,
        "job_variables": {"working_dir": "."},
        # With no step, Prefect would copy a folder, slides and .env included, to the worker.
        "pull_steps": [{"prefect.deployments.steps.set_working_directory": {"directory": "."}}],
        "concurrency_limit": 1,
    }
    client.create_deployment(
        name=names.scheduled,
        description="Process the slides that have arrived or changed since the last run.",
        schedules=[DeploymentScheduleCreate(schedule=cron, slug="regular")],
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        **common,
    )
    client.create_deployment(
        name=names.ad_hoc,
        description="Process an archive now. SOURCE, DEST and every setting can be changed for the run.",
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
        **common,
    )
