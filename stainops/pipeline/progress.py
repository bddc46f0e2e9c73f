"""How far a run has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Progress:
    slides: int
    estimated: int = 0
    ended: int = 0
    blocks: int = 0
    """Of the slides that have been estimated so far."""
    blocks_written: int = 0

    @contextmanager
    def writing(self, blocks: int) -> Iterator[Callable[[], None]]:
        """Count a slide's blocks. Gives the function to call for each; any left over are taken back."""
        self.blocks += blocks

        def written() -> None:
            nonlocal blocks
            blocks -= 1
            self.blocks_written += 1

        try:
            yield written
        finally:
            self.blocks -= blocks


Watcher = Callable[[Progress], None]
Counting = Callable[[int, int], None]
"""Is told how many are done, and of how many."""
