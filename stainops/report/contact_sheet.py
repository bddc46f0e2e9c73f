"""One picture of a comparison: a row for each slide, and a column for each method."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from stainops.errors import SetupError
from stainops.formats.memory import image_file
from stainops.report.comparison import Trial
from stainops.report.trial import NONE
from stainops.storage import Location

CELL, GAP, MARGIN, LINE = 180, 6, 20, 34
MAX_NAME = 150
_INK, _FAINT, _WARNING = "#241f2e", "#6b6577", "#9a3412"


def check_place(sheet: Location, source: Location) -> None:
    """Sources are never written to, and there the sheet would later pass for a slide."""
    if not sheet.name.lower().endswith(".png"):
        raise SetupError(
            f"the contact sheet is a PNG file; give --sheet a name that ends in .png, not {sheet}"
        )
    if sheet.url == source.url or sheet.key_under(source):
        raise SetupError(f"the contact sheet {sheet} would lie in SOURCE; give --sheet another place")


def draw(trials: Sequence[Trial]) -> bytes:
    """A PNG file. A fit's flags are written across the foot of its cell."""
    methods = list(trials[0].results)
    lefts = [MARGIN + column * (CELL + GAP) for column in range(len(methods))]
    width = lefts[-1] + CELL + MARGIN
    sheet = Image.new("RGB", (width, 2 * MARGIN + LINE + len(trials) * (LINE + CELL)), "white")
    pen = ImageDraw.Draw(sheet)
    for left, method in zip(lefts, methods, strict=True):
        pen.text(
            (left + CELL // 2, MARGIN),
            "as scanned" if method == NONE else method,
            _INK,
            anchor="ma",
            font_size=20,
        )
    for row, trial in enumerate(trials):
        top = MARGIN + 2 * LINE + row * (LINE + CELL)
        name = ascii(trial.slide_id)[1:-1][-MAX_NAME:]  # Pillow's font has no accents
        pen.text((MARGIN, top - 8), name, _FAINT, anchor="ls", font_size=16)
        for left, result in zip(lefts, trial.results.values(), strict=True):
            sheet.paste(ImageOps.fit(Image.fromarray(result.example), (CELL, CELL)), (left, top))
            if result.flags:
                pen.rectangle((left, top + CELL - 18, left + CELL - 1, top + CELL - 1), "white")
                pen.text((left, top + CELL - 4), ", ".join(result.flags), _WARNING, anchor="ls", font_size=12)
    return image_file(sheet, "PNG")
