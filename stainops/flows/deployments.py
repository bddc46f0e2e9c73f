"""Register an archive's two deployments with a Prefect server."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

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
_NAMING = "stainops-naming"  # a lock, lest two services that start together take the same names


@dataclass(frozen=True)
class Names:
    """An archive's deployments, and the work queue that keeps their runs with its own worker."""

    suffix: str = ""

    @property
    def scheduled(self) -> str:
        return f"scheduled{self.suffix}"

    @property
    def ad_hoc(self) -> str:
        return f"ad-hoc{self.suffix}"

    @property
    def queue(self) -> str:
        return f"default{self.suffix}"


def register(parameters: dict[str, Any], cron: str, timezone: str) -> Names:
    """Create or update the deployments for the flow's `parameters`. infra/prefect.yaml says the same."""
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValidationError as error:
        fault = error.errors()[0]
        raise SetupError(f"--{fault['loc'][0]} cannot be {fault['input']!r}") from None
    try:
        with get_client(sync_client=True) as client:
            _prepare(client)
            with concurrency(_NAMING):
                names = _names(client, parameters["source"], parameters["dest"])
                _deploy(client, names, parameters, schedule)
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"cannot use Prefect: {cause}. Check PREFECT_API_URL and its login") from None
    return names


def _prepare(client: SyncPrefectClient) -> None:
    """`prefect work-pool create` would make the server fetch a list of worker types from GitHub."""
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    with suppress(ObjectAlreadyExists):
        client.upsert_global_concurrency_limit_by_name(_NAMING, limit=1)


def _names(client: SyncPrefectClient, source: str, dest: str) -> Names:
    """A server's first archive has the plain names. Each archive keeps the names that it has."""

    def archive_of(names: Names) -> tuple[str, str] | None:
        try:
            held = client.read_deployment_by_name(f"{normalize_archive.name}/{names.scheduled}").parameters
        except ObjectNotFound:
            return None
        return held.get("source", ""), held.get("dest", "")

    word = re.sub(r"[^a-z0-9]+", "-", dest.rpartition("/")[2].lower())[:40]
    plain, own = Names(), Names(f"-{word}-{digest((source, dest), 'sha256')[:6]}")
    return plain if not archive_of(own) and archive_of(plain) in (None, (source, dest)) else own


def _deploy(client: SyncPrefectClient, names: Names, parameters: dict[str, Any], when: CronSchedule) -> None:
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
        schedules=[DeploymentScheduleCreate(schedule=when, slug="regular")],
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        **common,
    )
    client.create_deployment(
        name=names.ad_hoc,
        description="Process an archive now. SOURCE, DEST and every setting can be changed for the run.",
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
        **common,
    )
