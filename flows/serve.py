"""`python -m flows.serve SOURCE DEST`: a Prefect server if there is none, both deployments, and a worker."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from typing import Annotated, NoReturn

import typer

from flows.deployments import POOL, PROJECT, configured, register
from flows.processes import local_server, prefect_command
from stainops.cli.options import Dest, Source, with_settings
from stainops.cli.terminal import complain
from stainops.errors import SetupError, StainopsError
from stainops.settings import Settings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
@with_settings(Settings)
def serve(
    source: Source,
    dest: Dest,
    settings: Settings,
    cron: Annotated[str | None, typer.Option(help="When to run. Default: at 02:00 every night.")] = None,
    timezone: Annotated[str | None, typer.Option(help="The time zone of --cron. Default: UTC.")] = None,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="For the server started if PREFECT_API_URL is unset.")
    ] = 4200,
) -> None:
    """Process SOURCE into DEST on a schedule and on request, until stopped."""
    config = configured(source, dest, settings, cron, timezone)
    os.environ["DO_NOT_TRACK"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:
        running = {}
        if not os.environ.get("PREFECT_API_URL"):
            running["server"] = stack.enter_context(local_server(port))
        register(config)
        running["worker"] = stack.enter_context(
            prefect_command("worker", "start", "--pool", POOL, "--type", "process")
        )
        while not (ended := [name for name, process in running.items() if process.poll() is not None]):
            time.sleep(1)
        raise StainopsError(f"the Prefect {ended[0]} has stopped")


def _stop(*_: object) -> NoReturn:
    """Unwind, stopping the worker and then the server. A second signal must not cut that short."""
    _on_stop_signals(signal.SIG_IGN)
    sys.exit(0)


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
            signal.signal(number, handler)


if __name__ == "__main__":
    _on_stop_signals(_stop)
    try:
        app(prog_name="python -m flows.serve")
    except StainopsError as error:
        complain(f"error: {error}")
        sys.exit(2 if isinstance(error, SetupError) else 1)
