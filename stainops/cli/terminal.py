"""Print results to standard output, and progress and log messages to standard error."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:  # Importing the pipeline would slow down `--help`.
    from stainops.notices import Counting
    from stainops.pipeline.backlog import Progress, Watcher

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_UNLIMITED_WIDTH = 10_000  # In a file or a pipe, a table is given so many columns that no cell is wrapped.

_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


def say(line: str) -> None:
    """Print a line of results to standard output."""
    print(_escape_controls(line))


def complain(line: str) -> None:
    """Print an error, a notice or a line of the log to standard error."""
    _stderr.print(_escape_controls(line), soft_wrap=True)


def show_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1
) -> None:
    """Print a table. The first `text_columns` are aligned left, and the others, which hold numbers, right."""
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_escape_controls, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    console.print(table)


@contextmanager
def run_progress() -> Iterator["Watcher"]:
    """Show the progress bars of a pipeline run, and yield the callback that updates them."""
    # The forecast of the output size is worth showing even on a terminal.
    logging.getLogger("stainops.pipeline.forecast").setLevel(logging.INFO)
    with _progress_display() as display:
        names = ("slides estimated", "blocks written", "slides finished")
        tasks = [display.add_task(name, total=None) for name in names]

        def watch(now: "Progress") -> None:
            counts = (
                (now.estimated, now.slides),
                (now.blocks_written, now.blocks or None),
                (now.ended, now.slides),
            )
            for task, (completed, total) in zip(tasks, counts, strict=True):
                display.update(task, completed=completed, total=total)

        yield watch


@contextmanager
def progress_bar(what: str) -> Iterator["Counting"]:
    """Show one progress bar labelled `what`, and yield the callback that takes its count and total."""
    with _progress_display() as display:
        task = display.add_task(what, total=None)
        yield lambda done, total: display.update(task, completed=done, total=total)


@contextmanager
def _progress_display() -> Iterator[bars.Progress]:
    """Show progress bars and warnings on a terminal, and elsewhere a log with a line for each slide."""
    on_terminal = _stderr.is_terminal
    logger, handler = logging.getLogger("stainops"), _StderrHandler()
    handler.setFormatter(logging.Formatter(None if on_terminal else "%(asctime)s %(levelname)s %(message)s"))
    logger.setLevel(logging.WARNING if on_terminal else logging.INFO)
    logger.addHandler(handler)
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    try:
        with bars.Progress(*columns, console=_stderr, disable=not on_terminal, transient=True) as display:
            yield display
    finally:
        logger.removeHandler(handler)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            complain(line)


def _escape_controls(text: str) -> str:
    """Escape control characters, so that a file name or a label cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
