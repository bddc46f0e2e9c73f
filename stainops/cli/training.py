"""`stainops tiles`."""

from typing import Annotated

import typer
from typer import Option

from stainops.cli.options import Dest
from stainops.cli.terminal import complain, say, show_table
from stainops.errors import SetupError


def tiles(
    dest: Dest,
    size: Annotated[int, Option(help="A tile's side, in its own pixels.")] = 256,
    stride: Annotated[int | None, Option(help="From tile to tile, in those pixels. Default: size.")] = None,
    mpp: Annotated[float | None, Option(help="µm per pixel of a tile. Default: as stored.")] = None,
    min_tissue: Annotated[float, Option(help="The least share of a tile that is clean tissue.")] = 0.5,
    focus_samples: Annotated[int, Option(help="The most places per slide to measure sharpness at.")] = 1024,
    table: Annotated[str | None, Option(help="Cohort table that overrules the one of the run.")] = None,
    annotations: Annotated[
        str | None, Option(help="A folder of QuPath GeoJSON or ASAP XML files, named after their slides.")
    ] = None,
    background: Annotated[str | None, Option(help="The label of what no polygon covers.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a class of polygons; OLD= ignores it.")
    ] = None,
    min_label: Annotated[float, Option(help="The least share of a tile that its label covers.")] = 0.5,
    patient_from: Annotated[
        str | None,
        Option(help="For unknown patients: a regex with a patient group, or 'slide' if each is their own."),
    ] = None,
    splits: Annotated[str | None, Option(help="Patients in train,val,test. At first: 70,15,15.")] = None,
    hold_out: Annotated[str | None, Option(metavar="CENTRE", help="Make this centre the test split.")] = None,
    reshuffle: Annotated[
        int | None, Option(metavar="SEED", help="Forget the splits, and place every patient afresh.")
    ] = None,
) -> None:
    """Write DEST/tiles.parquet: the position, scores, label and split of every tile."""
    options = {name: value for name, value in locals().items() if name != "dest"}
    from rich.console import Console
    from rich.progress import Progress

    from stainops.training.index import write_tiles
    from stainops.training.splits import SPLITS

    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal, transient=True) as bars:
        bar = bars.add_task("slides indexed", total=None)
        result = write_tiles(
            dest,
            progress=lambda done, total: bars.update(bar, completed=done, total=total),
            **options | {"rename": _pairs(rename or [])},
        )

    used = [split for split in (*SPLITS, None) if any(split == key[0] for key in result.tiles)]
    labels = sorted({label for _, label in result.tiles}, key=lambda label: (label is None, label))
    counts = ([label or "(none)", *(f"{result.tiles[split, label]:,}" for split in used)] for label in labels)
    show_table("Tiles", ["label", *(split or "no split" for split in used)], counts)
    for notice in result.notices:
        complain(notice)
    for slide_id, reason in result.failures.items():
        say(f"{slide_id} is left out: {reason}")
    say(f"{result.tiles.total():,} tiles of {result.slides:,} slides: {result.file}")
    if result.failures:
        raise typer.Exit(1)


def _pairs(renames: list[str]) -> dict[str, str]:
    if wrong := [text for text in renames if "=" not in text]:
        raise SetupError(f"--rename takes OLD=NEW, not {wrong[0]!r}")
    return {old.strip(): new.strip() for old, _, new in (text.partition("=") for text in renames)}
