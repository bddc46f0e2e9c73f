"""What a model is to predict of each patch, where the table of patches says it patch by patch."""

import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.patch_list import OTHER
from stainops.store.tables import SlideRow
from stainops.training.table import SCHEMA
from stainops.training.targets import Target


class PatchLabels:
    """Of one slide. A patch is judged as its slide would be, if the slide had the patch's cells."""

    def __init__(self, row: SlideRow, facts: pa.Table, target: str | None) -> None:
        """`target` is as the user typed it."""
        text = (target or "").casefold()
        named = {OTHER + name.strip() for name in (text, *text.split(",", 1))}
        headings = [heading for heading in facts.column_names if heading.casefold() in named]
        self._row = row
        self._cells = {"label": facts["label"], **{h.removeprefix(OTHER): facts[h] for h in headings}}
        joined = pc.binary_join_element_wise(*self._cells.values(), "\0", null_handling="replace")
        self._lines = joined.combine_chunks().dictionary_encode()

    def variants(self, limit: int | None = None) -> list[SlideRow]:
        """The slide once for each different set of cells that its patches have."""
        return [self._variant(line) for line in self._lines.dictionary[:limit].to_pylist()]

    def columns(self, target: Target) -> dict[str, pa.Array]:
        """The index's columns that the patches' own cells decide. The slide's decide the others."""
        given = {name for name, cells in self._cells.items() if cells.null_count < len(cells)}
        labels = {"label": self._cells["label"]} if "label" in given and target.kind != "class" else {}
        if given.isdisjoint(target.columns):
            return labels
        cells = [target.cells(variant) for variant in self.variants()]
        keys = {"label": "slide_label"} if target.kind == "class" else {"value": "value", "event": "event"}
        return labels | {
            name: pa.array([one.get(key) for one in cells], SCHEMA.field(name).type).take(self._lines.indices)
            for name, key in keys.items()
        }

    def _variant(self, line: str) -> SlideRow:
        own = {name: cell for name, cell in zip(self._cells, line.split("\0"), strict=False) if cell}
        return self._row.replace(label=own.pop("label", None), columns=self._row.columns | own)
