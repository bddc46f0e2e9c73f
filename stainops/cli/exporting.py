"""`stainops export`."""

from typing import Annotated

import typer
from typer import Argument, Option

from stainops.cli.options import Dest
from stainops.cli.terminal import say


def export(
    dest: Dest,
    slides: Annotated[list[str], Argument(metavar="SLIDE...", help="Slide IDs or globs; '*' for all.")],
    out: Annotated[
        str, Argument(metavar="OUT", help="A folder, or a new .tif for one slide: a path or URL.")
    ],
    quality: Annotated[int, Option(help="JPEG quality, from 1 to 100.")] = 90,
) -> None:
    """Write normalised slides as pyramidal OME-TIFFs, for OpenSlide and QuPath; or patches as files."""
    from stainops.pipeline import export as exporting

    failed = False
    for done in exporting.export(dest, slides, out, quality=quality):
        say(str(done))
        failed |= bool(done.failure)
    if failed:
        raise typer.Exit(1)
