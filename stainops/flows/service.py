"""The scheduled service: a Prefect server if there is none, an archive's deployments, and a worker."""

import os
import time
from contextlib import ExitStack
from typing import Any, NoReturn

from stainops.errors import StainopsError
from stainops.flows.credentials import refuse_credentials
from stainops.flows.processes import local_server, prefect_command
from stainops.models import Options
from stainops.settings import Settings
from stainops.storage import Location


def flow_parameters(source: str, dest: str, settings: Settings, **stages: Options | None) -> dict[str, Any]:
    """What Prefect will store, and give to each run. `stages` are the flow's `tiles` and `features`."""
    options = {name: given for name, given in {"settings": settings, **stages}.items() if given}
    parameters = {
        "source": Location.parse(source, "source").url,
        "dest": Location.parse(dest, "dest").url,
        **{name: given.model_dump(mode="json", exclude_defaults=True) for name, given in options.items()},
    }
    refuse_credentials(parameters)
    return parameters


def serve(parameters: dict[str, Any], cron: str, timezone: str, port: int) -> NoReturn:
    """Work until this process is told to stop, or until the server or the worker does."""
    os.environ["DO_NOT_TRACK"] = "1"
    with ExitStack() as stack:
        running = {}
        if not os.environ.get("PREFECT_API_URL"):
            running["server"] = stack.enter_context(local_server(port))
        from stainops.flows.deployments import POOL, register  # only now: Prefect reads its URL on import

        names = register(parameters, cron, timezone)
        print(f"The deployments are stainops/{names.scheduled} and stainops/{names.ad_hoc}", flush=True)
        options = ("--pool", POOL, "--work-queue", names.queue, "--type", "process")
        running["worker"] = stack.enter_context(prefect_command("worker", "start", *options))
        while not (ended := [name for name, process in running.items() if process.poll() is not None]):
            time.sleep(1)
        raise StainopsError(f"the Prefect {ended[0]} has stopped")
