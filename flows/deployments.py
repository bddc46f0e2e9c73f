"""Register the deployments of infra/prefect.yaml with a Prefect server, for one archive."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

import httpx
import yaml

from flows.credentials import refuse_credentials
from flows.processes import prefect_command
from stainops.errors import SetupError
from stainops.settings import Settings
from stainops.storage import Location

PROJECT = Path(__file__).resolve().parent.parent
POOL = "stainops"


def configured(source: str, dest: str, settings: Settings, cron: str | None, timezone: str | None) -> Any:
    """The content of prefect.yaml with its blanks filled in."""
    parameters = {
        "source": Location.parse(source, "source").url,
        "dest": Location.parse(dest, "dest").url,
        "settings": settings.model_dump(mode="json", exclude_defaults=True),
    }
    refuse_credentials(parameters)
    if "{{" in json.dumps(parameters):
        raise SetupError("Prefect would take {{ in a path or setting for a template; use `stainops run`")
    timing = {name: value for name, value in {"cron": cron, "timezone": timezone}.items() if value}
    config = yaml.safe_load((PROJECT / "infra/prefect.yaml").read_text(encoding="utf-8"))
    for deployment in config["deployments"]:
        deployment["parameters"] = parameters
        for schedule in deployment.get("schedules", ()):
            schedule.update(timing)
    return config


def register(config: Any) -> None:
    _create_pool()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "prefect.yaml")
        file.write_text(yaml.safe_dump(config), encoding="utf-8")
        with prefect_command("deploy", "--all", "--prefect-file", str(file), stdout=PIPE) as deploy:
            account, _ = deploy.communicate()
            if deploy.returncode:
                print(account.decode(), file=sys.stderr)
                raise SetupError("Prefect refused the deployments, for the reason above")


def _create_pool() -> None:
    """`prefect work-pool create` would make the server fetch a list of worker types from GitHub."""
    # Prefect reads PREFECT_API_URL on import.
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    try:
        with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    except httpx.HTTPError as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"cannot use Prefect: {cause}. Check PREFECT_API_URL and its login") from None
