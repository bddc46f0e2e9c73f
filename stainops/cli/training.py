"""The commands that prepare a dataset for a model or a viewer: `tiles`, `embed`, `audit` and `export`."""

from typing import Annotated

import typer

from stainops.cli.options import Dest, with_settings
from stainops.cli.terminal import complain, progress_bar, say, show_table
from stainops.errors import counted
from stainops.features.encoders.options import EncoderOptions
from stainops.features.options import AuditOptions, EmbedOptions
from stainops.models import as_command_line
from stainops.tiles.options import TilesCommand


@with_settings(TilesCommand)
def tiles(dest: Dest, settings: TilesCommand) -> None:
    """Write DEST/tiles.parquet: the position, scores, label and split of every tile."""
    from stainops.report.refresh import write_tiles

    with progress_bar("slides indexed") as progress:
        result = write_tiles(dest, progress=progress, **settings.model_dump(exclude_unset=True))

    complain(f"Options in force: {result.options}")
    for line in result.understood:
        say(line)
    headings, *rows = result.table()
    show_table("The tile index", headings, rows, text_columns=2)
    for notice in result.notices:
        complain(notice)
    for slide_id, reason in result.failures.items():
        say(f"{slide_id} is left out: {reason}")
    say(f"{counted(result.tiles.total(), 'tiles')} of {counted(result.slides, 'slides')}: {result.file}")
    if result.failures:
        raise typer.Exit(1)


@with_settings(EmbedOptions)
def embed(dest: Dest, settings: EmbedOptions) -> None:
    """Write an encoder's features of every indexed tile, as one h5 file for each slide."""
    from stainops.features.embed import embed

    with progress_bar("tiles encoded") as progress:
        result = embed(dest, progress=progress, **settings.model_dump(exclude_unset=True))
    complain(f"Options in force: {result.options}")
    if result.encoder:
        complain(f"Encoder: {result.encoder}")
    for slide_id, reason in result.failures.items():
        say(f"{slide_id} has no features: {reason}")
    say(result.headline)
    if result.failures:
        raise typer.Exit(1)


@with_settings(AuditOptions)
def audit(dest: Dest, settings: AuditOptions) -> None:
    """Compare raw tiles with one or more matches for an encoder, and recommend which to use."""
    from stainops.features.audit import audit
    from stainops.store.dataset import Dataset
    from stainops.store.index import current_rows

    with progress_bar("tiles encoded") as progress:
        result = audit(dest, progress=progress, **dict(settings))
    for notice in result.notices:
        complain(notice)
    title = f"{result.tiles:,} tiles of {result.patients:,} patients at {result.centres:,} centres"
    headings, *rows = result.table()
    show_table(title, headings, rows, text_columns=2)
    for comparison in result.comparisons.values():
        say(" ".join([comparison.headline, *comparison.findings]))
    for sentence in filter(None, (*result.not_measured, result.confounding)):
        say(sentence)

    recommendation = result.recommendation
    assert recommendation
    say("")
    say(" ".join(["Recommendation:", recommendation.advice, *recommendation.reasons]))
    encoder = as_command_line(
        settings.model_dump(include=set(EncoderOptions.model_fields), exclude_unset=True)
    )
    sources = sorted({row.root for row in current_rows(Dataset.open(dest)) if row.usable})
    for command in dict.fromkeys(recommendation.command(source, dest, encoder) for source in sources):
        say(f"  {command}")


def export(
    dest: Dest,
    slides: Annotated[list[str], typer.Argument(metavar="SLIDE...", help="Slide IDs or globs; '*' for all.")],
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A folder, or a new .tif for one slide: a path or URL.")
    ],
    quality: Annotated[int, typer.Option(help="JPEG quality, from 1 to 100.")] = 90,
) -> None:
    """Write normalised slides as pyramidal OME-TIFFs for OpenSlide and QuPath, or patches as image files."""
    from stainops.curation import export as exporting

    failed = False
    for result in exporting.export(dest, slides, out, quality=quality):
        say(str(result))
        failed |= bool(result.failure)
    if failed:
        raise typer.Exit(1)
