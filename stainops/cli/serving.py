"""`stainops serve`."""

import signal
import sys
from typing import Annotated, NoReturn

import typer

from stainops.cli.options import Dest, Source, with_settings
from stainops.settings import Settings


@with_settings(Settings)
def serve(
    source: Source,
    dest: Dest,
    settings: Settings,
    cron: Annotated[str, typer.Option(help="When to run.")] = "0 2 * * *",
    timezone: Annotated[str, typer.Option(help="The time zone of --cron.")] = "UTC",
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="For the server started if PREFECT_API_URL is unset.")
    ] = 4200,
) -> None:
    """Process SOURCE into DEST on a schedule and on request, with Prefect, until stopped."""
    from stainops.flows import service

    parameters = service.flow_parameters(source, dest, settings)
    _on_stop_signals(_stop)
    service.serve(parameters, cron, timezone, port)


def _stop(*_: object) -> NoReturn:
    """Unwind, stopping the worker and then the server. A second signal must not cut that short."""
    _on_stop_signals(signal.SIG_IGN)
    sys.exit(0)


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
            signal.signal(number, handler)
