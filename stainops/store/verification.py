"""Find what is missing or damaged in a finished slide."""

from stainops.errors import DamagedError
from stainops.store.dataset import Dataset
from stainops.store.outputs import writers_of
from stainops.store.outputs.writer import Damage
from stainops.store.records import Plan
from stainops.store.shares import MASKS
from stainops.store.sources import patches_file, patches_of


def find_damage(dataset: Dataset, slide_id: str, *, quick: bool = False) -> list[Damage]:
    """Read every byte of a slide's outputs; if `quick`, only see that their files exist."""
    if (record := dataset.record(slide_id)) is None:
        return [Damage(dataset.record_file(slide_id), "the record is missing or damaged")]
    masks = dataset.ledger(record.key) / MASKS
    found = [] if masks.entry() else [Damage(masks, f"the masks of {slide_id} are missing")]
    try:
        patches_of(dataset, record)
    except DamagedError as error:
        found.append(Damage(patches_file(dataset, record.key), str(error)))
    if (plan := dataset.plan(record.key)) is None:
        return [
            Damage(dataset.plan_file(record.key), f"the plan of {slide_id} is missing or damaged"),
            *found,
        ]
    for writer in writers_of(dataset, Plan(record=record, kept=plan.kept), record.outputs):
        found += writer.find_damage(quick=quick)
    return found
