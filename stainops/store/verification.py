"""Find what is missing or damaged in a finished slide."""

from stainops.store.dataset import Dataset
from stainops.store.outputs import writers_of
from stainops.store.outputs.writer import Damage
from stainops.store.records import Plan
from stainops.store.shares import MASKS


def find_damage(dataset: Dataset, slide_id: str, *, quick: bool = False) -> list[Damage]:
    """Read every byte of a slide's outputs; if `quick`, only see that their files exist."""
    if (record := dataset.record(slide_id)) is None:
        return [Damage(dataset.record_file(slide_id), "the record is missing or damaged")]
    masks = dataset.ledger(record.key) / MASKS
    found = [] if masks.entry() else [Damage(masks, f"the masks of {slide_id} are missing")]
    if (plan := dataset.plan(record.key)) is None:
        return [
            Damage(dataset.plan_file(record.key), f"the plan of {slide_id} is missing or damaged"),
            *found,
        ]
    for writer in writers_of(dataset, Plan(record=record, kept=plan.kept), record.outputs):
        found += writer.find_damage(quick=quick)
    return found
