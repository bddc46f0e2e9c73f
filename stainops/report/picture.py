"""One picture of what normalising did: a column for each centre, before above after."""

from collections.abc import Sequence

from PIL import Image

from stainops.store.dataset import Dataset
from stainops.store.previews import EXAMPLE, read_preview
from stainops.store.tables import SlideRow


def before_after(dataset: Dataset, rows: Sequence[SlideRow]) -> Image.Image:
    chosen = list({row.centre: row for row in rows if row.status == "done"}.values())[:6]
    picture = Image.new("RGB", (EXAMPLE * max(len(chosen), 1), 2 * EXAMPLE), "white")
    for column, row in enumerate(chosen):
        preview = read_preview(dataset.ledger(row.slide_id))
        picture.paste(preview.before, (column * EXAMPLE, 0))
        picture.paste(preview.after, (column * EXAMPLE, EXAMPLE))
    return picture
