"""Where each mark of a chart goes, and in what colour. The templates draw them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from skimage.color import lab2rgb

from stainops.report.statistics import Change, Group, Grouping
from stainops.stains.density import Floats, Matrix, transmitted

MAX_DOTS = 400  # in a scatter plot
MAX_NAMES = 12  # written beside the dots of a scatter plot
MAX_STRIP_DOTS = 20  # beyond it, a strip shows percentiles
# Okabe and Ito's colours, which colour-blind readers can tell apart.
LABEL_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STAIN_DENSITIES = (0.9, 0.55)  # at which haematoxylin and eosin look as they do in tissue
# Axes never zoom in further than these, so that a trifle looks like one.
_LEAST_NMI, LEAST_LAB, _LEAST_SHARE = 0.1, 10, 10
_NAME_LETTERS = 14
_ROOM_FOR_NAMES = 1.3
_LETTER_WIDTH, _LINE_HEIGHT = 1.5, 6  # in per cent of a plot


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Floats, least_span: float, room: float = 1.1) -> Self:
        """An axis that holds all values, with ticks at round numbers."""
        middle = float(values.min() + values.max()) / 2
        span = room * max(float(np.ptp(values)), least_span)
        power = 10 ** math.floor(math.log10(span / 7))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= span / 7)
        return cls(middle - span / 2, middle + span / 2, step)

    def at(self, value: float) -> float:
        """In per cent of the axis's length."""
        return round(100 * (float(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        steps = range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)
        return [(self.at(i * self.step), f"{i * self.step:g}") for i in steps]


class Dot(NamedTuple):
    x: float
    y: float
    colour: str
    name: str


@dataclass(frozen=True)
class Scatter:
    x: Axis
    y: Axis
    dots: list[Dot]
    crosses: Sequence[Dot] = ()

    def place(self, dot: Dot) -> tuple[float, float]:
        """In per cent, from the top left."""
        return self.x.at(dot.x), round(100 - self.y.at(dot.y), 1)

    @property
    def names(self) -> list[tuple[float, float, str]]:
        """Names next to their marks, the outermost dots first, where they would cover nothing."""
        places = np.array([self.place(dot) for dot in self.dots])
        remoteness = np.linalg.norm(places - np.median(places, axis=0), axis=1)
        marks = [*self.crosses, *(self.dots[i] for i in np.argsort(-remoteness, kind="stable"))]
        taken = [(*self.place(mark), _LETTER_WIDTH) for mark in marks]  # each a middle and half a width
        names = []
        for mark in marks[: len(self.crosses) + 2 * MAX_NAMES]:
            text = mark.name if len(mark.name) <= _NAME_LETTERS else f"…{mark.name[1 - _NAME_LETTERS :]}"
            (left, top), reach = self.place(mark), len(text) * _LETTER_WIDTH / 2
            aside = reach + 1.5 * _LETTER_WIDTH
            for dx, dy in ((0, -_LINE_HEIGHT), (0, _LINE_HEIGHT), (aside, 0), (-aside, 0)):
                x, y = left + dx, top + dy
                if all(abs(x - u) > reach + half or abs(y - v) > 0.9 * _LINE_HEIGHT for u, v, half in taken):
                    taken.append((x, y, reach))
                    names.append((round(x, 1), round(y, 1), text))
                    break
        return names[: len(self.crosses) + MAX_NAMES]


class Strip(NamedTuple):
    """A few values as dots, or many as their 5th, 25th, 50th, 75th and 95th percentiles."""

    dots: list[float]
    box: list[float]


def nmi_axis(slides: Group) -> Axis:
    return Axis.around(np.concatenate(slides.nmi), _LEAST_NMI)


def strip(values: Floats, axis: Axis) -> Strip:
    if len(values) <= MAX_STRIP_DOTS:
        return Strip([axis.at(value) for value in values], [])
    return Strip([], [axis.at(value) for value in np.percentile(values, (5, 25, 50, 75, 95))])


def colour_scatter(slides: Group, paints: dict[str, str] | None = None) -> Change[Scatter]:
    """Slides by yellowness and lightness, on the same axes before and after.

    A dot has the slide's own colour or, given `paints`, its label's.
    """
    drawable = [i for i, row in enumerate(slides.rows) if not paints or row.label in paints]
    shown = np.random.default_rng(0).permutation(drawable)[:MAX_DOTS]
    rows, labs = [slides.rows[i] for i in shown], [lab[shown, :3] for lab in slides.lab]
    x, y = (Axis.around(np.vstack(labs)[:, column], LEAST_LAB) for column in (2, 0))

    def scatter(lab: Floats) -> Scatter:
        colours = [paints[row.label or ""] for row in rows] if paints else tissue_colours(lab)
        return Scatter(x, y, list(map(Dot, lab[:, 2], lab[:, 0], colours, (row.slide_id for row in rows))))

    return Change(*map(scatter, labs))


def label_paints(labels: Grouping) -> dict[str, str]:
    names = (group.name for group in labels.largest(len(LABEL_COLOURS)))
    return dict(zip(names, LABEL_COLOURS, strict=False))


def stain_maps(centres: Sequence[Group], reference: Matrix) -> list[Scatter]:
    """For each stain, the centres by how much of the light it absorbs is blue, and how much red."""
    names = [*(centre.name for centre in centres), "reference"]
    matrices = np.array([*(centre.mean_stains for centre in centres), reference[:, :2]])
    shares = 100 * matrices / np.abs(matrices).sum(axis=1, keepdims=True)
    colours = zip(*map(stain_colours, matrices), strict=True)
    maps = []
    for (red, _, blue), paints in zip(shares.T, colours, strict=True):
        dots = list(map(Dot, blue, red, paints, names))
        x, y = (Axis.around(side, _LEAST_SHARE, _ROOM_FOR_NAMES) for side in (blue, red))
        maps.append(Scatter(x, y, dots[:-1], dots[-1:]))
    return maps


def tissue_colours(lab: Sequence[Floats] | Floats) -> list[str]:
    return _hex(np.rint(255 * lab2rgb(np.array(lab))))


def stain_colours(matrix: Matrix) -> list[str]:
    return _hex(transmitted((matrix[:, :2] * _STAIN_DENSITIES).T).astype(float))


def _hex(colours: Floats) -> list[str]:
    return [f"#{colour.tobytes().hex()}" for colour in colours.astype(np.uint8)]
