"""`stainops export`."""

from typing import Annotated

from typer import Argument, Option

from stainops.cli.options import Dest
from stainops.cli.terminal import say


def export(
    dest: Dest,
    slide_id: Annotated[str, Argument(metavar="SLIDE_ID", help="The slide's path under SOURCE.")],
    out: Annotated[str, Argument(metavar="OUT.ome.tif", help="A new file: a path or URL.")],
    quality: Annotated[int, Option(help="JPEG quality, from 1 to 100.")] = 90,
) -> None:
    """Write a normalised slide as a pyramidal OME-TIFF, for QuPath and other viewers."""
    from stainops.training.export import export_slide

    say(str(export_slide(dest, slide_id, out, quality=quality)))
