"""What the figures come to, in plain words."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stainops.report.statistics import Centre, Change, Group, Grouping

# Ratios of after to before.
MUCH_LESS = 0.6
LESS = 0.9
MORE = 1.1
UNSEEN = 1.0  # a ΔE that the eye cannot tell from none
# MaskFractions of the lead over chance that is left.
MUCH_LOST = 0.5
NEARLY_GONE = 0.1
MAX_NAMED = 3  # centres in a sentence


class Finding(NamedTuple):
    tone: Literal["good", "neutral", "doubt"]
    text: str


def verdicts(slides: Group | None, centres: Sequence[Centre]) -> list[Finding]:
    """The first is the headline. However well the rest came out, the loss of a whole centre goes first."""
    colour = overall(slides, sum(centre.counts.total() for centre in centres))
    failed = [centre.name for centre in centres if centre.has_failed]
    unusable = [centre.name for centre in centres if not (centre.usable or centre.has_failed)]
    losses = [
        Finding("doubt", sentence.format(_listed(names)))
        for sentence, names in [
            ("Every slide from {} failed.", failed),
            ("No slide from {} is usable.", unusable),
        ]
        if names
    ]
    return [*losses, colour] if slides else [colour, *losses]


def overall(slides: Group | None, total: int) -> Finding:
    """Judged by the spread of colour and the CV of NMI together. `total` counts slides of any status."""
    if slides is None:
        return Finding("doubt", "No slide is usable yet.")
    if len(slides.rows) < total / 2:
        return Finding("doubt", "Most slides are not usable.")
    nmi, spread = slides.nmi_summary, slides.spread
    if nmi.nmi_before_cv is None or nmi.nmi_after_cv is None:
        return Finding("neutral", "One slide is usable, so there is nothing to compare it with yet.")
    if max(spread) < UNSEEN:
        return Finding("neutral", "The slides were alike in colour already, and still are.")
    changes = [spread, Change(nmi.nmi_before_cv, nmi.nmi_after_cv)]
    if all(after < MUCH_LESS * before for before, after in changes):
        return Finding("good", "The slides now look much more alike.")
    if not any(after < LESS * before for before, after in changes):
        return Finding("doubt", "The slides look no more alike than before.")
    if any(after > MORE * before for before, after in changes):
        return Finding("doubt", "The slides look more alike by one measure, and less by the other.")
    return Finding("good", "The slides now look more alike.")


def about_centres(centres: Grouping) -> Finding:
    if centres.prediction is None:
        return Finding("neutral", "There are too few centres or patients to tell if colour shows the centre.")
    before, after = centres.prediction
    fell = after.clearly_below(before)
    if after.beats_chance and fell:
        if after.lead < NEARLY_GONE * before.lead:
            return Finding("good", "Colour now shows the centre only a little better than chance.")
        return Finding("neutral", "Colour shows the centre less than it did, but still beats chance.")
    if after.beats_chance:
        return Finding("doubt", "Colour shows which centre a slide is from, even after normalisation.")
    if before.beats_chance and fell:
        return Finding("good", "Colour no longer clearly shows which centre a slide is from.")
    if before.beats_chance:
        return Finding("neutral", "Too few patients to tell if colour still shows the centre, as it did.")
    return Finding("neutral", "Colour does not clearly show the centre, before or after.")


def about_labels(labels: Grouping) -> Finding:
    if labels.prediction is None:
        return Finding("neutral", "There are too few labels or patients to tell if the labels differ.")
    before, after = labels.prediction
    fell = after.clearly_below(before)
    if after.beats_chance:
        if fell and after.lead < MUCH_LOST * before.lead:
            return Finding("doubt", "The labels still differ in colour, but much less than they did.")
        return Finding("good", "The labels differ in colour after normalisation.")
    if before.beats_chance and fell:
        return Finding("doubt", "The labels differed in colour before, and no longer clearly do.")
    if before.beats_chance:
        return Finding("neutral", "Too few patients to tell if the labels still differ, as they did.")
    return Finding("neutral", "Colour alone does not clearly tell the labels apart, before or after.")


def change_in_words(before: float, after: float) -> str:
    if math.isclose(before, after, rel_tol=0.005, abs_tol=1e-9):
        return "as before"
    if after > 2 * before:
        return "over twice as much"
    return f"{abs(after - before) / before:.0%} {'less' if after < before else 'more'}"


def _listed(centres: Sequence[str]) -> str:
    if len(centres) > MAX_NAMED:
        centres = [*centres[: MAX_NAMED - 1], f"{len(centres) - MAX_NAMED + 1:,} other centres"]
    return " and ".join(filter(None, [", ".join(centres[:-1]), centres[-1]]))
