"""The pieces of HTML with which a profile, a slide, a dataset and a run's summary show in a notebook.

Every function escapes the text that it is given, unless that is `Html`. A display embeds its pictures, has no
script, and takes the notebook's font and colours, so that it suits light and dark themes alike.
"""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL import Image

MAX_ROWS = 12
_RULE = "1px solid rgba(128,128,128,.35)"
_FAINT = "font-size:12px;opacity:.75"


class Html(str):
    """Text that is already HTML, and so is not escaped again."""


def card(title: str, subtitle: str, *parts: str) -> Html:
    """Return a whole display: a heading, and the parts that are not empty, one below another."""
    heading = _element(
        "div", "", _element("b", "margin-right:.7em", title), _element("span", _FAINT, subtitle)
    )
    style = f"border:{_RULE};border-radius:8px;padding:12px 14px;max-width:860px;overflow-wrap:anywhere"
    return _element("div", f"{style};display:grid;gap:12px;line-height:1.4", heading, *filter(None, parts))


def note(text: str) -> Html:
    """Return a line of small print."""
    return _element("div", _FAINT, text)


def facts(values: Mapping[str, object]) -> Html:
    """Return named values side by side. Those that are None or empty are left out."""
    shown = {name: value for name, value in values.items() if value not in (None, "")}
    return row(_element("div", "margin-right:14px", note(name), value) for name, value in shown.items())


def row(parts: Iterable[str]) -> Html:
    """Return parts side by side, wrapped to the notebook's width, or nothing if there are none."""
    parts = [part for part in parts if part]
    return _element("div", "display:flex;flex-wrap:wrap;gap:8px", *parts) if parts else Html()


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Html:
    """Return a table of the first `MAX_ROWS` rows with a count of the rest, or nothing if there are none."""
    if not rows:
        return Html()
    style = f"text-align:left;padding:2px 14px 2px 0;border-bottom:{_RULE};overflow-wrap:break-word"
    lines = [
        _element("tr", "background:none", *(_element(tag, style, cell) for cell in cells))
        for tag, cells in [("th", headings), *(("td", cells) for cells in rows[:MAX_ROWS])]
    ]
    rest = note(f"and {len(rows) - MAX_ROWS:,} more") if len(rows) > MAX_ROWS else ""
    whole = _element("table", "border-collapse:collapse;font-size:13px;margin:0;color:inherit", *lines)
    return _element("div", "overflow-x:auto", whole, rest)


def swatch(rgb: Iterable[float], name: str, detail: str = "", side: int = 36) -> Html:
    """Return a square of a colour, whose levels are from 0 to 255, with its name beside it."""
    colour = "#" + "".join(f"{min(max(round(level), 0), 255):02x}" for level in rgb)
    size = f"flex:none;width:{side}px;height:{side}px"
    square = _element("div", f"{size};border-radius:4px;border:{_RULE};background:{colour}")
    label = _element("div", "font-size:13px", name, note(detail))
    return _element("div", "display:flex;gap:6px;align-items:center;margin-right:10px", square, label)


def figure(images: Sequence["Image.Image"], caption: str, side: int) -> Html:
    """Return RGB images one below another, each at most `side` pixels wide and high, above a caption."""
    tags = []
    for image in images:
        small, buffer = image.copy(), io.BytesIO()
        small.thumbnail((2 * side, 2 * side))  # Twice the pixels keep it sharp on a dense screen.
        small.save(buffer, "JPEG", quality=85)
        width = max(side * image.width // max(image.size), 1)
        tags.append(
            Html(
                f'<img src="data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}" '
                f'alt="{html.escape(caption)}" width="{width}" '
                'style="display:block;max-width:100%;border-radius:4px;margin:0 0 4px">'
            )
        )
    return _element("div", f"width:{side}px;max-width:100%", *tags, note(caption))


def _element(tag: str, style: str, *children: object) -> Html:
    # A notebook would typeset the text between two dollar signs as a formula, unless a tag parts them.
    content = "".join(
        child if isinstance(child, Html) else html.escape(str(child)).replace("$", "<span>$</span>")
        for child in children
    )
    return Html(f'<{tag} style="{style}">{content}</{tag}>')
