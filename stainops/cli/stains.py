"""`stainops fit` and `stainops compare`."""

from typing import Annotated

import typer

from stainops.cli.options import Source, with_settings
from stainops.settings import Fitting


@with_settings(Fitting)
def fit(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="A slide or image: a path or URL.")],
    settings: Fitting,
    source_mpp: Annotated[float | None, typer.Option(help="µm per pixel, if the file does not say.")] = None,
) -> None:
    """Print the stain profile of a slide or image as JSON."""
    from stainops import api

    print(api.fit(image, mpp=source_mpp, **settings.model_dump()).model_dump_json(indent=2))


def compare(source: Source) -> None:
    """Score every method on a sample of your own slides, and draw a contact sheet."""
