"""The geometry and colours of the report's charts, which the macros in templates/charts.html draw.

Positions are in per cent of a plot, so that a chart fills any width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from skimage.color import lab2rgb

from stainops.report.statistics import BeforeAfter, Group, Grouping
from stainops.stains.density import Floats, Matrix, transmitted_rgb

MAX_DOTS = 400  # in a scatter plot
_MAX_NAMES = 12  # written beside the dots of a scatter plot
MAX_STRIP_DOTS = 20  # With more slides, a strip shows percentiles.
# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
_LABEL_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STAIN_DENSITIES = (0.9, 0.55)  # at which haematoxylin and eosin look as they do in tissue
# Axes never zoom in further than these, so that a small difference looks small.
_MIN_NMI_SPAN, MIN_LAB_SPAN, _MIN_SHARE_SPAN = 0.1, 10, 10
_NAME_LETTERS = 14
_ROOM_FOR_NAMES = 1.3
_LETTER_WIDTH, _LINE_HEIGHT = 1.5, 6  # in per cent of a plot


@dataclass(frozen=True)
class Axis:
    """The range of a chart's axis, and the step between its ticks."""

    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Floats, min_span: float, padding: float = 1.1) -> Self:
        """Return an axis that holds all values and spans at least `min_span`, with ticks at round numbers."""
        middle = float(values.min() + values.max()) / 2
        span = padding * max(float(np.ptp(values)), min_span)
        power = 10 ** math.floor(math.log10(span / 7))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= span / 7)
        return cls(middle - span / 2, middle + span / 2, step)

    def at(self, value: float) -> float:
        """Return the position of a value, in per cent of the axis's length."""
        return round(100 * (float(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position in per cent and the text of each tick."""
        steps = range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)
        return [(self.at(i * self.step), f"{i * self.step:g}") for i in steps]


class Dot(NamedTuple):
    """A mark of a scatter plot, in the units of its axes, with a CSS colour."""

    x: float
    y: float
    colour: str
    name: str


@dataclass(frozen=True)
class Scatter:
    """A scatter plot, whose marks are drawn as dots or as crosses."""

    x: Axis
    y: Axis
    dots: list[Dot]
    crosses: Sequence[Dot] = ()

    def place(self, dot: Dot) -> tuple[float, float]:
        """Return a mark's x and y in per cent of the plot, from its top left corner."""
        return self.x.at(dot.x), round(100 - self.y.at(dot.y), 1)

    @property
    def names(self) -> list[tuple[float, float, str]]:
        """The x, y and text of the names that fit beside their marks. Outlying dots are named first."""
        places = np.array([self.place(dot) for dot in self.dots])
        remoteness = np.linalg.norm(places - np.median(places, axis=0), axis=1)
        marks = [*self.crosses, *(self.dots[i] for i in np.argsort(-remoteness, kind="stable"))]
        # Each place that is taken has the x and y of its middle, and half its width.
        taken = [(*self.place(mark), _LETTER_WIDTH) for mark in marks]
        names = []
        for mark in marks[: len(self.crosses) + 2 * _MAX_NAMES]:
            text = mark.name if len(mark.name) <= _NAME_LETTERS else f"…{mark.name[1 - _NAME_LETTERS :]}"
            (left, top), half_width = self.place(mark), len(text) * _LETTER_WIDTH / 2
            sideways = half_width + 1.5 * _LETTER_WIDTH
            for dx, dy in ((0, -_LINE_HEIGHT), (0, _LINE_HEIGHT), (sideways, 0), (-sideways, 0)):
                x, y = left + dx, top + dy
                if all(abs(x - u) > half_width + w or abs(y - v) > 0.9 * _LINE_HEIGHT for u, v, w in taken):
                    taken.append((x, y, half_width))
                    names.append((round(x, 1), round(y, 1), text))
                    break
        return names[: len(self.crosses) + _MAX_NAMES]


class Strip(NamedTuple):
    """A strip plot: the positions of a few values, or of the percentiles 5, 25, 50, 75 and 95 of many."""

    dots: list[float]
    box: list[float]


def nmi_axis(slides: Group) -> Axis:
    return Axis.around(np.concatenate(slides.nmi), _MIN_NMI_SPAN)


def strip(values: Floats, axis: Axis) -> Strip:
    if len(values) <= MAX_STRIP_DOTS:
        return Strip([axis.at(value) for value in values], [])
    return Strip([], [axis.at(value) for value in np.percentile(values, (5, 25, 50, 75, 95))])


def colour_scatter(slides: Group, palette: dict[str, str] | None = None) -> BeforeAfter[Scatter]:
    """Plot the slides by CIELAB's b and L, on the same axes before and after.

    A dot has the slide's own colour or, if a `palette` is given, the colour of the slide's label.
    """
    drawable = [i for i, row in enumerate(slides.rows) if not palette or row.label in palette]
    shown = np.random.default_rng(0).permutation(drawable)[:MAX_DOTS]
    rows, labs = [slides.rows[i] for i in shown], [lab[shown, :3] for lab in slides.lab]
    x, y = (Axis.around(np.vstack(labs)[:, column], MIN_LAB_SPAN) for column in (2, 0))

    def scatter(lab: Floats) -> Scatter:
        colours = [palette[row.label or ""] for row in rows] if palette else tissue_colours(lab)
        return Scatter(x, y, list(map(Dot, lab[:, 2], lab[:, 0], colours, (row.slide_id for row in rows))))

    return BeforeAfter(*map(scatter, labs))


def label_palette(labels: Grouping) -> dict[str, str]:
    """Return a colour for each of the largest labels."""
    names = (group.name for group in labels.largest(len(_LABEL_COLOURS)))
    return dict(zip(names, _LABEL_COLOURS, strict=False))


def stain_maps(centres: Sequence[Group], reference: Matrix) -> list[Scatter]:
    """Plot the centres and the reference for each stain, by the shares of blue and red in its density."""
    names = [*(centre.name for centre in centres), "reference"]
    matrices = np.array([*(centre.mean_stains for centre in centres), reference[:, :2]])
    shares = 100 * matrices / np.abs(matrices).sum(axis=1, keepdims=True)
    colours = zip(*map(stain_colours, matrices), strict=True)
    maps = []
    for (red, _, blue), dot_colours in zip(shares.T, colours, strict=True):
        dots = list(map(Dot, blue, red, dot_colours, names))
        x, y = (Axis.around(side, _MIN_SHARE_SPAN, _ROOM_FOR_NAMES) for side in (blue, red))
        maps.append(Scatter(x, y, dots[:-1], dots[-1:]))
    return maps


def tissue_colours(lab: Sequence[Floats] | Floats) -> list[str]:
    """Return (n, 3) CIELAB colours as CSS colours."""
    return _hex(np.rint(255 * lab2rgb(np.array(lab))))


def stain_colours(matrix: Matrix) -> list[str]:
    """Return the CSS colours of a stain matrix's haematoxylin and eosin."""
    return _hex(transmitted_rgb((matrix[:, :2] * _STAIN_DENSITIES).T).astype(float))


def _hex(colours: Floats) -> list[str]:
    return [f"#{colour.tobytes().hex()}" for colour in colours.astype(np.uint8)]
