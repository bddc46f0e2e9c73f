"""`stainops serve`."""

import signal
import sys
from typing import Annotated, NoReturn

import typer

from stainops.cli.options import Dest, Source, with_settings
from stainops.settings import Settings
from stainops.training.features.options import BagLayout, FeatureOptions
from stainops.training.options import TileOptions


@with_settings(Settings)
def serve(
    source: Source,
    dest: Dest,
    settings: Settings,
    tiles: Annotated[
        bool, typer.Option("--tiles", help="Keep the tile index up to date, with the options that it has.")
    ] = False,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Keep the index and this encoder's features up to date."),
    ] = None,
    layout: Annotated[BagLayout, typer.Option(help="Of the features.")] = "trident",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the encoder.")
    ] = False,
    cron: Annotated[str, typer.Option(help="When to run.")] = "0 2 * * *",
    timezone: Annotated[str, typer.Option(help="The time zone of --cron.")] = "UTC",
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="For the server started if PREFECT_API_URL is unset.")
    ] = 4200,
) -> None:
    """Process SOURCE into DEST on a schedule and on request, with Prefect, until stopped."""
    from stainops.flows import service
    from stainops.training.features.encoders import find_encoder

    features = None
    if encoder:
        find_encoder(encoder)  # a missing extra is told now, and not at two in the morning
        features = FeatureOptions.checked(encoder=encoder, layout=layout, trust_remote_code=trust_remote_code)
    stages = {"tiles": TileOptions.checked() if tiles else None, "features": features}
    parameters = service.flow_parameters(source, dest, settings, **stages)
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
