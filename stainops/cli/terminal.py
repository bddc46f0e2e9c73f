"""Results go to standard output; progress and the log go to standard error."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:  # importing the pipeline would slow down `--help`
    from stainops.pipeline.backlog import Progress, Watcher
from stainops.notices import Counting

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_UNBOUNDED = 10_000  # columns: in a file or a pipe, no cell is folded

_errors = Console(stderr=True, markup=False, emoji=False, highlight=False)


def say(line: str) -> None:
    print(_plain(line))


def complain(line: str) -> None:
    _errors.print(_plain(line), soft_wrap=True)


def show_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], *, text: int = 1) -> None:
    """The first `text` columns hold text, and the others numbers."""
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number < text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED
    console.print(table)


@contextmanager
def watching() -> Iterator["Watcher"]:
    """Show a run's progress."""
    logging.getLogger("stainops.pipeline.forecast").setLevel(logging.INFO)  # what the run will write
    with _showing() as display:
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
def counting(what: str) -> Iterator[Counting]:
    """Show one count, and give the function to call with it and its total."""
    with _showing() as display:
        task = display.add_task(what, total=None)
        yield lambda done, total: display.update(task, completed=done, total=total)


@contextmanager
def _showing() -> Iterator[bars.Progress]:
    """On a terminal, progress bars and warnings. Elsewhere, a log with a line for each slide."""
    logger, handler = logging.getLogger("stainops"), _Log()
    handler.setFormatter(
        logging.Formatter(None if _errors.is_terminal else "%(asctime)s %(levelname)s %(message)s")
    )
    logger.setLevel(logging.WARNING if _errors.is_terminal else logging.INFO)
    logger.addHandler(handler)
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    try:
        with bars.Progress(
            *columns, console=_errors, disable=not _errors.is_terminal, transient=True
        ) as display:
            yield display
    finally:
        logger.removeHandler(handler)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            complain(line)


def _plain(text: str) -> str:
    """A name or a label must not be able to drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
