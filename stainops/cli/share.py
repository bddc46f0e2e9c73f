"""The command that hands features to another tool: `share`."""

from typing import Annotated

import typer

from stainops.cli.options import Dest, with_settings
from stainops.cli.terminal import complain, progress_bar, say
from stainops.features.share.options import ShareOptions, ToolName


@with_settings(ShareOptions)
def share(
    dest: Dest,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A folder outside DEST: a path or URL.")],
    tool: Annotated[ToolName, typer.Option("--for", help="The tool that is to read OUT.")],
    settings: ShareOptions,
) -> None:
    """Write bags, tables and splits under the names that TRIDENT, STAMP or CLAM looks for."""
    from stainops.features.share.sharing import share

    with progress_bar("bags written") as progress:
        result = share(dest, out, tool, progress=progress, **dict(settings))
    for notice in result.notices:
        complain(notice)
    for slide_id, reason in result.failures.items():
        say(f"{slide_id} is left out: {reason}")
    say(result.headline)
    if result.failures:
        raise typer.Exit(1)
