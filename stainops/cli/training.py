"""`stainops tiles`."""

import typer

from stainops.cli.options import Dest, with_settings
from stainops.cli.terminal import complain, counting, say, show_table
from stainops.training.options import TileOptions


@with_settings(TileOptions)
def tiles(dest: Dest, settings: TileOptions) -> None:
    """Write DEST/tiles.parquet: the position, scores, label and split of every tile."""
    from stainops.training.index import write_tiles
    from stainops.training.splits import SPLITS

    with counting("slides indexed") as progress:
        result = write_tiles(dest, progress=progress, **settings.model_dump(exclude_unset=True))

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
