"""One slide's Dask graph, handed to Ray a few tasks at a time.

Submitted whole, the graphs of a few large slides would queue tens of thousands of tasks, and every
slide's last task would wait behind all of them.
"""

from collections import deque
from typing import Any

from dask.task_spec import Task, TaskRef
from ray.util.dask import ray_dask_get

from stainops.pipeline.actors import Ref
from stainops.pipeline.apply import Work, apply_block, finish_slide
from stainops.store.layout import Block


class SlideGraph:
    """A tree: a task for each block, which depends on the blocks whose pieces it merges."""

    def __init__(self, work: Work, timeout: float) -> None:
        self.work = work
        self._timeout = timeout
        layout = work.plan.layout()
        self.top = layout.top
        tiers = range(self.top.tier + 1) if work.dataset.manifest.settings.outputs else ()
        self._children = {block: layout.children(block) for tier in tiers for block in layout.blocks(tier)}
        self._children.setdefault(self.top, [])
        self._pieces: dict[Block, Ref] = {}
        # Siblings go together, so that few pieces wait to be merged.
        leaves = (block for block, children in self._children.items() if not children)
        self.ready = deque(sorted(leaves, key=lambda block: (block.parent, block)))
        self.size = len(self._children)
        self.finished = 0

    def submit(self, count: int, options: dict[str, Any]) -> dict[Ref, Block]:
        """Start up to `count` of the tasks that are ready."""
        blocks = [self.ready.popleft() for _ in range(min(count, len(self.ready)))]
        graph: dict[Any, Any] = {}
        for block in blocks:
            graph |= {_key(child): self._pieces.pop(child) for child in self._children[block]}
            graph[_key(block)] = self._task(block)
        refs = ray_dask_get(graph, list(map(_key, blocks)), ray_persist=True, ray_remote_args=options)
        return dict(zip(refs, blocks, strict=True))

    def complete(self, block: Block, piece: Ref) -> None:
        self.finished += 1
        if block != self.top:
            self._pieces[block] = piece
            if all(child in self._pieces for child in self._children[block.parent]):
                self.ready.appendleft(block.parent)

    def _task(self, block: Block) -> Task:
        pieces = [TaskRef(_key(child)) for child in self._children[block]]
        if block == self.top:
            return Task(_key(block), finish_slide, self.work, self._timeout, *pieces)
        return Task(_key(block), apply_block, self.work, block, self._timeout, *pieces)


def _key(block: Block) -> str:
    return f"block-{block.name}"
