"""What the end of a run prints: whether it worked, what went wrong, what to do next, and then the NMI."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stainops.cli.terminal import say, show_table
from stainops.errors import counted

if TYPE_CHECKING:  # Importing the pipeline would slow down `--help`.
    from stainops.pipeline.summarize import Summary

_PROBLEMS_SHOWN = 20
_NAMES_IN_A_COMMAND = 5


def print_outcome(summary: "Summary", dest: str) -> None:
    """Print the end of a run. A centre that is mostly held comes first, because it may bias the cohort."""
    from stainops.pipeline.summarize import NMI_HEADINGS

    if held := summary.held_centres:
        say(f"{held.finding} {held.advice}")
        say(f"  {held.command}")
        say("")
    say(_verdict(summary))
    say(f"This run: {summary.headline}")
    problems = [f"{row.slide_id} {row.status}: {row.reason}" for row in summary.ended if row.reason]
    problems += [f"{row.slide_id} held: {row.held}" for row in summary.ended if row.held and not row.reason]
    for line in problems[:_PROBLEMS_SHOWN]:
        say(f"  {line}")
    if len(problems) > _PROBLEMS_SHOWN:
        say(f"  and {len(problems) - _PROBLEMS_SHOWN:,} more")
    say("")
    _advise(summary, dest, is_cut_short=len(problems) > _PROBLEMS_SHOWN)
    if summary.centres:
        say("")
        say("NMI measures how dark a slide's tissue is. A lower SD and CV mean that slides are more alike.")
        show_table("NMI by centre", [name.replace(" ", "\n") for name in NMI_HEADINGS], summary.nmi_table())


def advise_setting_aside(dest: str, failed: Sequence[str]) -> None:
    """Print the command that sets aside the slides with these IDs."""
    is_short = len(failed) <= _NAMES_IN_A_COMMAND and all(map(str.isprintable, failed))
    options = [word for name in (failed if is_short else ["*"]) for word in ("--set-aside", name)]
    say("Mend what failed, and run again. If a file is damaged for good, let later runs pass over it:")
    _show_command("review", dest, *options)


def _verdict(summary: "Summary") -> str:
    """Return the sentences that say whether the run worked, and how much of the dataset can be used."""
    if summary.usable:
        ready = counted(summary.usable, "slides", "[is|are] ready to use")
    else:
        ready = "No slide is ready to use"
    if summary.held:
        ready += f", and {counted(summary.held, 'slides', '[is|are] held for you to review')}"
    if summary.unsaved:
        return f"The run did not finish, because the tables and the report were not saved: {summary.unsaved}"
    if summary.failures:
        verdict = "The run worked in part" if summary.usable or summary.held else "The run did not work"
        return f"{verdict}: {counted(len(summary.failures), 'slides')} failed. {ready}."
    if not summary.ended:
        return f"The dataset is up to date. {ready}."
    return f"The run {'worked' if summary.usable else 'ended without a failure'}. {ready}."


def _advise(summary: "Summary", dest: str, *, is_cut_short: bool) -> None:
    """Print what to do next."""
    if summary.unsaved:
        say("Mend the cause, and run the same command again. Finished slides are kept.")
        return
    if summary.failures:
        advise_setting_aside(dest, [row.slide_id for row in summary.failures])
    say("Open the report in a browser, to see the slides before and after:")
    say(f"  {dest.rstrip('/')}/report.html")
    if is_cut_short or summary.held or not summary.usable:
        say("List the slides that are not usable, with the reasons:")
        _show_command("status", dest)
    if summary.usable:
        say("Cut the slides into tiles for training:")
        _show_command("tiles", dest)


def _show_command(*words: str) -> None:
    say(f"  stainops {shlex.join(words)}")
