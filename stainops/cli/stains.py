"""The commands that examine stains without writing a dataset: `fit` and `compare`."""

from typing import Annotated

import typer

from stainops.cli.options import Source, with_settings
from stainops.cli.terminal import complain, say, show_table
from stainops.errors import counted
from stainops.settings import Fitting, Match, Settings


@with_settings(Fitting)
def fit(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="A slide or image: a path or URL.")],
    settings: Fitting,
    source_mpp: Annotated[float | None, typer.Option(help="µm per pixel, if the file does not say.")] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Fit it even if it is blank or not H&E.")] = False,
) -> None:
    """Print the stain profile of a slide or image as JSON."""
    from stainops import api

    print(api.fit(image, mpp=source_mpp, accept=accept, **settings.model_dump()).model_dump_json(indent=2))


def compare(
    source: Source,
    slides: Annotated[int, typer.Option(min=1, max=100, help="How many slides to sample.")] = 12,
    sheet: Annotated[str, typer.Option(help="Where to write the contact sheet.")] = "stainops-compare.png",
    reference: Annotated[
        str | None, typer.Option(help="A built-in reference, slide, image or profile JSON. Default: classic.")
    ] = None,
    match: Annotated[
        Match | None, typer.Option(help="The match to use with every method. Methods differ most with p99.")
    ] = None,
    centre_from: Annotated[
        str | None, typer.Option(help=Settings.model_fields["centre_from"].description)
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed for sampling slides and crops.")] = 0,
) -> None:
    """Score every method and match on a sample of your own slides, and draw a contact sheet."""
    from stainops.report import compare as comparison
    from stainops.storage import Location

    archive, target = Location.parse(source), Location.parse(sheet, "dest")
    comparison.check_sheet_location(target, archive)
    candidates = comparison.sampling_order(archive, centre_from, seed)
    references = comparison.load_references(reference, match)
    trials = comparison.compare_methods(candidates, slides, references, seed, complain, match)
    title = f"Methods on {len(trials)} of {counted(len(candidates), 'slides')}"
    show_table(
        title,
        ("method", *comparison.APPEARANCE_HEADINGS),
        comparison.score_table(trials, comparison.APPEARANCE_HEADINGS),
    )
    say(comparison.LEGEND)
    show_table(
        "Fits by method",
        ("method", *comparison.FIT_HEADINGS),
        comparison.score_table(trials, comparison.FIT_HEADINGS),
    )
    target.write(comparison.draw_contact_sheet(trials))
    say(f"Contact sheet: {target}")
