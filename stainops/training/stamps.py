"""Whether a slide is still what a tile index took it for."""

import hashlib

from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.records import Record
from stainops.store.tables import SlideRow


def stamp(slide: SlideRow | Record) -> str:
    """Changes with whatever a slide's tiles depend on: its pixels, scale, centre, patient and label."""
    facts = slide.source_version, slide.mpp, slide.centre, slide.patient, slide.label
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def current_rows(dataset: Dataset) -> list[SlideRow]:
    """Every slide. One whose replacement failed is described as its surviving output is."""
    index = Index(dataset)
    index.notice_deletions()
    rows = index.rows | index.recorded_rows()
    return [rows[slide_id] for slide_id in sorted(rows)]
