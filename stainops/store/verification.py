"""Find what is missing or damaged in a finished slide."""

from stainops.store.dataset import Dataset
from stainops.store.outputs import writers_of
from stainops.store.outputs.writer import Damage
from stainops.store.records import Plan
from stainops.store.shares import MASKS

RECORD = "zarr.json"


def find_damage(dataset: Dataset, slide_id: str, *, quick: bool = False) -> list[Damage]:
    """Read every byte of a slide that is done; if `quick`, only see that its files exist."""
    record = dataset.record(slide_id)
    plan = record and dataset.plan(record.key)
    file = dataset.folder(slide_id) / RECORD
    if record is None or plan is None:
        return [Damage(file, f"its {'plan' if record else 'record'} is missing or damaged")]
    if not (dataset.ledger(record.key) / MASKS).entry():
        return [Damage(file, "its masks are missing")]
    writers = writers_of(dataset, Plan(record=record, kept=plan.kept), record.outputs)
    return [damage for writer in writers for damage in writer.find_damage(quick=quick)]
