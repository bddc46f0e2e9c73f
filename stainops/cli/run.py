"""The commands that run the pipeline: `run`, `demo` and `serve`."""

import signal
import sys
from typing import Annotated, NoReturn

import typer
from rich.filesize import decimal

from stainops.cli.options import Dest, Source, with_settings
from stainops.cli.outcome import print_outcome
from stainops.cli.terminal import complain, run_progress, say, show_table
from stainops.errors import SetupError, counted
from stainops.features.options import FeatureOptions
from stainops.settings import Settings
from stainops.tiles.options import BagLayout, TileOptions


@with_settings(Settings)
def run(
    source: Source,
    dest: Dest,
    settings: Settings,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Forecast the cost, and write nothing.")] = False,
) -> None:
    """Separate and normalise the new and changed slides of SOURCE into DEST."""
    if dry_run:
        _print_forecast(source, dest, settings)
    else:
        _run(source, dest, settings)


def demo(dest: Dest = "stainops-demo") -> None:
    """Make a small synthetic archive of several centres, and run the real pipeline on it."""
    from stainops.pipeline.demo import draw_picture, make_archive
    from stainops.store.dataset import Dataset

    complain("Drawing synthetic slides")
    archive, table = make_archive(dest)
    _run(archive.url, dest, Settings(table=(table.url,)))
    say(f"Before and after: {draw_picture(Dataset.open(dest))}")


@with_settings(Settings)
def serve(
    source: Source,
    dest: Dest,
    settings: Settings,
    tiles: Annotated[
        bool, typer.Option("--tiles", help="Keep the tile index up to date, with its current options.")
    ] = False,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Keep the index and this encoder's features up to date."),
    ] = None,
    weights: Annotated[str | None, typer.Option(metavar="PATH", help="A preset's local weights.")] = None,
    layout: Annotated[BagLayout, typer.Option(help="The layout of the feature files.")] = "trident",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the encoder.")
    ] = False,
    cron: Annotated[str, typer.Option(help="The schedule, as a cron expression.")] = "0 2 * * *",
    timezone: Annotated[str, typer.Option(help="The time zone of --cron.")] = "UTC",
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="The Prefect server's port, if PREFECT_API_URL is unset.")
    ] = 4200,
) -> None:
    """Process SOURCE into DEST on a schedule and on request, with Prefect, until stopped."""
    from stainops.features.encoders.finding import find_encoder
    from stainops.flows import service

    if settings.redo:
        raise SetupError("--redo would redo those slides on every scheduled run; give it to `stainops run`")
    features = None
    if encoder:
        find_encoder(encoder, weights)  # A missing extra is reported now, and not at the first run.
        features = FeatureOptions.checked(
            encoder=encoder, weights=weights, layout=layout, trust_remote_code=trust_remote_code
        )
    stages = {"tiles": TileOptions.checked() if tiles else None, "features": features}
    parameters = service.flow_parameters(source, dest, settings, **stages)
    _handle_stop_signals(_stop_serving)
    service.serve(parameters, cron, timezone, port)


def _run(source: str, dest: str, settings: Settings) -> None:
    """Run the pipeline and print its summary. Exit with status 1 unless it succeeded."""
    from stainops.pipeline.run import Run

    with run_progress() as watch, Run(source, dest, settings) as current:
        current.discover()
        for line in current.explanation if sys.stderr.isatty() else ():  # Elsewhere, the log has these.
            complain(line)
        current.process(watch)
        summary = current.summarize()
    print_outcome(summary, dest)
    if not summary.succeeded:
        raise typer.Exit(1)


def _print_forecast(source: str, dest: str, settings: Settings) -> None:
    from stainops.pipeline.forecast import forecast

    result = forecast(source, dest, settings)
    for notice in (f"Options in force: {result.options}", *result.notices):
        complain(notice)
    cpus = counted(result.cpus, "CPUs")
    figures = {
        "slides listed": f"{result.listed:,}",
        "slides to process": f"{result.slides:,}",
        "source bytes": decimal(result.source_bytes),
        "pixels": f"{result.pixels / 1e6:,.0f} Mpx",
        "pixels to write": f"{result.written_pixels / 1e6:,.0f} Mpx",
        "output bytes": decimal(round(result.output_bytes)),
        "CPU hours": _hours(result.cpu_seconds),
        f"hours on the clock, with {cpus}": _hours(result.clock_seconds),
    }
    show_table("Forecast", ["", "about"], figures.items())
    say(
        f"Estimated from {counted(result.sampled, 'sampled slides')} on this machine. Slow storage adds time."
    )
    if settings.address and not settings.workers:
        say("The cluster was not asked for its CPUs; give their number with --workers.")
    say("Nothing was written.")


def _hours(seconds: float) -> str:
    """Return a time in hours, followed by the minutes if it is under an hour."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f}"
    minutes = counted(round(seconds / 60), "minutes") if seconds >= 60 else "under a minute"
    return f"{seconds / 3600:.2g} ({minutes})"


def _stop_serving(*_: object) -> NoReturn:
    """Handle a signal by raising `SystemExit`, which stops the worker and then the server.

    Further signals are ignored, so that they cannot interrupt that cleanup.
    """
    _handle_stop_signals(signal.SIG_IGN)
    sys.exit(0)


def _handle_stop_signals(handler: "signal._HANDLER") -> None:
    """Set the handler of SIGINT, SIGTERM and SIGHUP, except for a SIGHUP that is ignored, as by nohup."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
            signal.signal(number, handler)
