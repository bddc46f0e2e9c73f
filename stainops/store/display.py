"""How a slide and a dataset show in a notebook.

The pictures are the previews that the report shows, so a display reads a few small files and never a source.
"""

import io
from collections import Counter
from contextlib import suppress

import pyarrow as pa
from PIL import Image, ImageColor

from stainops import notebook
from stainops.errors import StorageError
from stainops.notebook import Html
from stainops.stains.profile import stain_swatches
from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.store.ledger import NORMALIZED, OVERLAY, THUMBNAIL, Ledger
from stainops.store.previews import MASK_COLOURS, typical_crop
from stainops.store.records import Record

_PICTURE_ERRORS = (StorageError, OSError, SyntaxError, ValueError)
_EXAMPLES = 6
_SLIDE_SIDE, _TILE_SIDE = 270, 130


def slide_html(ledger: Ledger, record: Record) -> Html:
    """Return the display of a finished slide: its overview before and after, its masks, and its stains."""
    folder, overviews, tiles = ledger.slide(record.key), [], []
    scanned, normalized, overlay = (_picture(folder / name) for name in (THUMBNAIL, NORMALIZED, OVERLAY))
    masks = None
    if scanned and overlay:
        masks = Image.alpha_composite(scanned.convert("RGBA"), overlay.convert("RGBA").resize(scanned.size))
    for caption, image in {"As scanned": scanned, "Normalised": normalized, "Masks": masks}.items():
        if image:
            overviews.append(notebook.figure([image.convert("RGB")], caption, _SLIDE_SIDE))
    for image, caption in zip(_crops(folder), ("A tile as scanned", "Normalised"), strict=False):
        tiles.append(notebook.figure([image], caption, _TILE_SIDE))
    legend = (notebook.swatch(ImageColor.getrgb(c), name, side=10) for name, c in MASK_COLOURS.items())
    return notebook.card(
        record.slide_id,
        describe_size(record),
        notebook.facts({"flags": ", ".join(record.flags)}),
        notebook.row(overviews),
        notebook.row(legend) if masks else "",
        notebook.row(tiles),
        stain_swatches(record.profile) if record.profile else "",
    )


def describe_size(record: Record) -> str:
    """Return a slide's size and scale in words, such as "2,000 x 1,500 px at 0.5 µm"."""
    return f"{record.width:,} x {record.height:,} px" + (f" at {record.mpp:.3g} µm" if record.mpp else "")


def dataset_html(ledger: Ledger) -> Html:
    """Return a dataset's counts of slides, and a tile from each of a few centres before and after."""
    try:
        content = (ledger.root / "slides.parquet").read_if_present() or b""
        slides = open_parquet(content).read(columns=["key", "centre", "status", "usable"], use_threads=False)
    except (StorageError, pa.ArrowException, OSError, KeyError):
        return notebook.note("The table of slides cannot be read. `stainops run` writes it.")
    counts: Counter[str] = Counter()
    for group in slides.group_by(["status", "usable"]).aggregate([([], "count_all")]).to_pylist():
        state = "usable" if group["usable"] else "held" if group["status"] == "done" else group["status"]
        counts[state] += group["count_all"]
    usable = slides.filter(slides["usable"])
    centres = usable.group_by("centre", use_threads=False).aggregate([("key", "list"), ([], "count_all")])
    largest = centres.sort_by([("count_all", "descending"), ("centre", "ascending")])[:_EXAMPLES]
    by_centre = zip(largest["centre"].to_pylist(), largest["key_list"], strict=True)
    turns = [
        (turn, name, key) for name, keys in by_centre for turn, key in enumerate(keys.values[:_EXAMPLES])
    ]
    examples = sorted((name, key.as_py()) for _, name, key in sorted(turns, key=lambda t: t[0])[:_EXAMPLES])
    pairs = ledger.root.each(lambda example: _crops(ledger.slide(example[1])), examples)
    figures = [
        notebook.figure(p, name, _TILE_SIDE) for (name, _), p in zip(examples, pairs, strict=True) if p
    ]
    totals = {"slides": len(slides), **dict(counts.most_common()), "centres": len(centres)}
    return Html(
        notebook.facts({name: f"{count:,}" for name, count in totals.items()})
        + notebook.row(figures)
        + (notebook.note("Tiles as scanned, and below them normalised.") if figures else "")
    )


def _crops(folder: Location) -> tuple[Image.Image, ...]:
    """Return a slide's typical tile before and after, or nothing if its preview is missing or damaged."""
    with suppress(*_PICTURE_ERRORS):
        return typical_crop(folder)
    return ()


def _picture(file: Location) -> Image.Image | None:
    with suppress(*_PICTURE_ERRORS):
        return Image.open(io.BytesIO(file.read())).copy()
    return None
