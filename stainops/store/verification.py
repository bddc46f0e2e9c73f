"""Find what is missing or damaged in a finished slide."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stainops.errors import DamagedError
from stainops.storage import Location
from stainops.store import shards
from stainops.store.dataset import Dataset
from stainops.store.layout import Block, Layout
from stainops.store.records import Plan
from stainops.store.shares import MASKS

RECORD = "zarr.json"
_AT_ONCE = 4  # shards in memory


@dataclass(frozen=True)
class Damage:
    slide_id: str
    key: str
    """Under the slide's folder."""
    cause: str
    block: Block | None = None
    """The block to redo, if it is a shard."""

    def __str__(self) -> str:
        return f"{self.slide_id}: {self.key}: {self.cause}"


def find_damage(dataset: Dataset, slide_id: str, *, quick: bool = False) -> list[Damage]:
    """Read every byte of a slide that is done; if `quick`, only see that its shards exist."""
    record = dataset.record(slide_id)
    plan = record and dataset.plan(record.key)
    if record is None or plan is None:
        return [Damage(slide_id, RECORD, f"its {'plan' if record else 'record'} is missing or damaged")]
    if not (dataset.ledger(record.key) / MASKS).entry():
        return [Damage(slide_id, RECORD, "its masks are missing")]
    plan, folder = Plan(record=record, kept=plan.kept), dataset.folder(slide_id)
    layout = plan.layout()
    present = {entry.location.key_under(folder) for entry in folder.entries()}

    def check_document(item: tuple[str, Any]) -> Damage | None:
        with suppress(ValueError):
            if json.loads((folder / item[0]).read_if_present() or b"") == item[1]:
                return None
        return Damage(slide_id, item[0], "it is missing or altered")

    def check_shard(item: tuple[str, Block, int]) -> Damage | None:
        name, block, level = item
        key = f"{name}/{block.shard_key(level)}"
        if key not in present:
            return Damage(slide_id, key, "it is missing", block)
        try:
            if not quick:
                _check_shard(folder / key, layout, block, level)
        except DamagedError as error:
            return Damage(slide_id, key, str(error), block)
        return None

    expected = [(pixels.name, *shard) for shard in layout.shards() for pixels in dataset.images(plan.profile)]
    found = folder.each(check_document, dataset.metadata(plan).items())
    for start in range(0, len(expected), _AT_ONCE):
        found += folder.each(check_shard, expected[start : start + _AT_ONCE])
    return [damage for damage in found if damage]


def _check_shard(location: Location, layout: Layout, block: Block, level: int) -> None:
    content = location.read()
    index = shards.read_index(content, layout.shard_shape(level))
    ranges = [shards.byte_range(index, cell) for cell in layout.chunks(block, level)]
    if len(content) != max(stop for _, stop in ranges):
        raise DamagedError("its length is wrong")
    for start, stop in ranges:
        shards.checked(memoryview(content)[start:stop])
