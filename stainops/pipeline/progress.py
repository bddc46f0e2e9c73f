"""How far a run has come."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Progress:
    slides: int
    estimated: int = 0
    ended: int = 0
    blocks: int = 0
    """Of the slides that have been estimated so far."""
    blocks_written: int = 0


Watcher = Callable[[Progress], None]
