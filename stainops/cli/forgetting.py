"""`stainops forget`."""

import sys
from typing import Annotated

import typer

from stainops.cli.options import Dest
from stainops.cli.terminal import complain, say, show_table
from stainops.errors import SetupError, StainopsError


def forget(
    dest: Dest,
    patient: Annotated[list[str] | None, typer.Option(metavar="ID", help="May be repeated.")] = None,
    slide: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Slides whose ID or name fits. May be repeated.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even on a terminal.")] = False,
) -> None:
    """Delete every trace of a patient or of slides from a dataset, and keep later runs from adding them."""
    from stainops.pipeline import forgetting
    from stainops.pipeline.editing import editing

    if not (patient or slide):
        raise SetupError("say whom to forget, with --patient ID or --slide GLOB")
    with editing(dest) as editor:
        erasure = forgetting.plan_erasure(editor.index, patient or [], slide or [])
        versions = ((row.slide_id, row.patient or "") for row in erasure.slides)
        lines = [list(version) for version in dict.fromkeys(versions)]
        show_table("To delete", ["slide", "patient"], lines, text=2)
        say("With them go their images, pictures, decisions, splits, tiles in every index, and features.")
        if sys.stdin.isatty() and not yes and not typer.confirm("Delete them for good?", err=True):
            raise StainopsError("nothing was deleted")
        forgetting.forget(editor.index, erasure)
    say(f"{len({name for name, _ in lines})} slides are forgotten. {forgetting.OUT_OF_REACH}")
    for slide_id in erasure.relatives:
        complain(f"{slide_id} stays, but seems to show the same glass; forget it too if it does")
