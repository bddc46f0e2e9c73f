"""`stainops embed` and `stainops audit`."""

import typer

from stainops.cli.options import Dest, with_settings
from stainops.cli.terminal import complain, counting, say, show_table
from stainops.training.features.options import AuditOptions, EmbedOptions


@with_settings(EmbedOptions)
def embed(dest: Dest, settings: EmbedOptions) -> None:
    """Write an encoder's features of every indexed tile, as one h5 file for each slide."""
    from stainops.pipeline import embedding

    with counting("tiles encoded") as progress:
        result = embedding.embed(dest, progress=progress, **dict(settings))
    for slide_id, reason in result.failures.items():
        say(f"{slide_id} has no features: {reason}")
    say(result.headline)
    if result.failures:
        raise typer.Exit(1)


@with_settings(AuditOptions)
def audit(dest: Dest, settings: AuditOptions) -> None:
    """Say whether normalising helps an encoder, on a balanced sample of the indexed tiles."""
    from stainops.pipeline import auditing

    with counting("tiles encoded") as progress:
        result = auditing.audit(dest, progress=progress, **dict(settings))
    for notice in result.notices:
        complain(notice)
    title = f"{result.tiles:,} tiles of {result.patients:,} patients at {result.centres:,} centres"
    rows = ([name, *measure.in_words(), measure.effect] for name, measure in result.measures())
    show_table(title, ["with 95% intervals", "raw", "normalised", "change", "effect"], rows)
    for sentence in (result.headline, *result.findings):
        say(sentence)
