"""The `stainops` command. Each subcommand imports what it needs when it runs, so that `--help` is fast."""

import atexit
import gc
import os
import signal
import sys
import threading
from importlib.metadata import version
from types import FrameType
from typing import Annotated, NoReturn

import typer

from stainops.cli import stains, training
from stainops.cli.curation import (
    after_interrupted_forget,
    forget,
    masks,
    method,
    report,
    review,
    status,
    verify,
)
from stainops.cli.help import GroupedCommands, GroupedOptions
from stainops.cli.options import Command
from stainops.cli.run import demo, run, serve
from stainops.cli.share import share
from stainops.cli.terminal import complain
from stainops.errors import SetupError, StainopsError

_START_UP_SECONDS = 5.0

app = typer.Typer(
    cls=GroupedCommands,
    subcommand_metavar="COMMAND [ARGS]",
    epilog="Start with `stainops demo`. `stainops COMMAND --help` gives the options.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# These commands finish an interrupted `forget` by themselves, or have no dataset.
_UNWRAPPED = (demo, run, serve, forget, review, stains.fit, stains.compare)

# Each task has its commands, with the line that `stainops --help` shows for each.
_TASKS: dict[str, dict[Command, str]] = {
    "Try it out": {
        demo: "Normalise a small synthetic archive, to see what you get.",
        stains.fit: "Print the stain profile of one slide or image.",
        stains.compare: "Compare the methods on a sample of your slides.",
    },
    "Normalise an archive": {
        run: "Normalise the new and changed slides of SOURCE into DEST.",
        serve: "Do the same on a schedule, with Prefect.",
    },
    "Check and review": {
        status: "Count the slides, and say why any is not usable.",
        report: "Write the dataset's report again.",
        review: "Keep or exclude slides, and apply edited masks.",
        masks: "Write masks to edit in QuPath.",
        verify: "Find and repair damaged outputs.",
        forget: "Delete every trace of a patient or a slide.",
    },
    "Prepare for training": {
        training.tiles: "List the tiles, with their labels and splits.",
        training.embed: "Compute an encoder's features of every tile.",
        training.audit: "Measure whether normalising helps an encoder.",
    },
    "Share and publish": {
        share: "Hand the features to TRIDENT, STAMP or CLAM.",
        training.export: "Write normalised slides as OME-TIFFs.",
        method: "Print a methods paragraph for a paper.",
    },
}

for task, commands in _TASKS.items():
    for command, line in commands.items():
        app.command(cls=GroupedOptions, short_help=line, rich_help_panel=task)(
            command if command in _UNWRAPPED else after_interrupted_forget(command)
        )


@app.callback(invoke_without_command=True)
def _program(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Make archives of H&E whole-slide images ready for machine learning."""
    if show_version:
        print(f"stainops {version('stainops')}")


def main() -> None:
    """Run the command line. Exit with status 2 if the command cannot start, and 1 after any other error."""
    _defer_garbage_collection()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Our matrices are tiny, and idle BLAS threads spin.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _stop)
    try:
        app()
    except StainopsError as error:
        complain(f"error: {error}")
        sys.exit(2 if isinstance(error, SetupError) else 1)


def _defer_garbage_collection() -> None:
    """Turn off garbage collection during start-up and at exit.

    Repeatedly scanning the objects that imports create takes a fifth of a short command's time.
    """
    gc.disable()
    timer = threading.Timer(_START_UP_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()
    atexit.register(gc.freeze)


def _stop(number: int, _: FrameType | None) -> NoReturn:
    """Handle a signal by raising `SystemExit`, so that the cluster is stopped and the lease released.

    Further signals are ignored, so that they cannot interrupt that cleanup.
    """
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    complain("Stopping. Finished work is saved.")
    sys.exit(128 + number)
