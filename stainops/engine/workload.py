"""How much work is left, and the one rule by which it is cut into tasks.

An item's work consists of *blocks*, and a task takes a run of consecutive ones. A CPU's *share* is all the
work that is left, divided by the number of CPUs. A task gets a quarter of a share. That is a whole item while
the backlog is deep, and ever shorter runs towards the end, so that all CPUs finish together. This is guided
self-scheduling (Polychronopoulos and Kuck, 1987).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_TASKS_PER_SHARE = 4
_LATE_SHARES = 1.5  # A task that holds more than this many shares would keep the other CPUs waiting.
PROCESS_BYTES = 550 << 20  # This is the average memory use of an actor or a task's worker.
_FEW_BLOCKS = 8  # So few blocks are worth neither another cut nor another CPU.


@dataclass(eq=False)
class Item:
    """The size and progress of one item."""

    weight: float
    """A guess at the item's work, in any unit that all items share, made before its blocks are known."""
    blocks: int = 1
    done: int = 0


class Workload:
    """The items that have not ended, whether they have started or not."""

    def __init__(self, weights: Sequence[float] = ()) -> None:
        self.items = len(weights)
        self._weight = float(sum(weights))
        self._spare_blocks = 0  # the blocks that are left of the items, beyond one for each

    @property
    def useful_cpus(self) -> int:
        """The number of CPUs that the work could keep busy."""
        return self.items + self._spare_blocks // _FEW_BLOCKS

    def plan(self, item: Item, blocks: int) -> None:
        """Record how many blocks an item has."""
        self._count(item, -1)
        item.blocks, item.done = blocks, 0
        self._count(item, +1)

    def advance(self, item: Item, done: int) -> None:
        """Record how many blocks of an item are finished."""
        self._count(item, -1)
        item.done = done
        self._count(item, +1)

    def end(self, item: Item) -> None:
        self._count(item, -1)
        self.items -= 1

    def run_length(self, item: Item, cpus: int) -> int:
        """Return the number of an item's blocks that one task should take now."""
        return min(max(math.floor(self._share(item, cpus) / _TASKS_PER_SHARE), 1), item.blocks)

    def is_late(self, item: Item, tasks: int, cpus: int) -> bool:
        """Return whether an item's unfinished tasks are so long that it should be cut again.

        That happens when nodes have joined, or when the item is much slower than its weight suggested.
        """
        return (item.blocks - item.done) / tasks > max(_LATE_SHARES * self._share(item, cpus), _FEW_BLOCKS)

    def _share(self, item: Item, cpus: int) -> float:
        """Return one CPU's share of the work that is left, counted in blocks of this item."""
        return self._weight / max(cpus, 1) * item.blocks / item.weight

    def _count(self, item: Item, sign: int) -> None:
        left = item.blocks - item.done
        self._weight += sign * item.weight * left / item.blocks
        self._spare_blocks += sign * max(left - 1, 0)
