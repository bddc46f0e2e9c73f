"""`stainops review` and `masks`."""

from typing import Annotated

import typer

from stainops.cli.options import Dest
from stainops.cli.terminal import complain, say, show_table
from stainops.errors import SetupError


def review(
    dest: Dest,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A table of slide, decision (keep, exclude or undecided), note."),
    ] = None,
    masks: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Edited masks: a QuPath GeoJSON file named after each slide."),
    ] = None,
) -> None:
    """Apply the decisions saved from the report, or edited masks. They last across runs."""
    from stainops.pipeline import review as reviewing

    if file is None and masks is None:
        raise SetupError("give FILE, the decisions that the report saves, or --masks FOLDER")
    result = reviewing.review(dest, file, masks)
    if result.revisions:
        show_table("Changed", ["slide", "change", "now"], result.revisions, text=3)
    advice = "; run `stainops tiles` for an index that obeys" if result.revisions else ""
    say(f"{len(result.revisions)} changed, {result.unchanged} already so{advice}")


def masks(
    dest: Dest,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where to write them: a path or URL.")],
    slide: Annotated[str, typer.Option(help="Only slides whose ID or file name fits this glob.")] = "*",
) -> None:
    """Write slides' masks as GeoJSON, to edit in QuPath and give to `stainops review --masks`."""
    from stainops.pipeline.polygons import write_masks
    from stainops.storage import Location
    from stainops.store.dataset import Dataset

    is_whole = True
    for file, obstacle in write_masks(Dataset.open(dest), Location.parse(folder, "dest"), slide):
        if obstacle:
            complain(f"{file} is not written: {obstacle}")
            is_whole = False
        else:
            say(str(file))
    if not is_whole:
        raise typer.Exit(1)
