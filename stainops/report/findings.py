"""The sentences in which the report sums up its statistics, and the thresholds that choose among them."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stainops.report.statistics import BeforeAfter, Centre, Group, Grouping
from stainops.slides.stain_check import is_held_for_colour
from stainops.store.memory.facts import OF_FORGOTTEN_PATIENT
from stainops.store.records import OVERRULED
from stainops.store.tables import SlideRow
from stainops.tiles.confounding import Confounding

# These are ratios of a measure after normalisation to the same measure before.
_MUCH_LESS = 0.6
_LESS = 0.9
_MORE = 1.1
# These are the shares of a probe's lead over chance that remain after normalisation.
_MUCH_LOST = 0.5
_NEARLY_GONE = 0.1
_JUST_VISIBLE = 1.0  # the least ΔE that the eye can see
_MAX_NAMED = 3  # centres in a sentence


class Finding(NamedTuple):
    """A sentence of the report, with the CSS class that colours its dot green, grey or amber."""

    tone: Literal["good", "neutral", "doubt"]
    text: str


class HeldCentres(NamedTuple):
    """The centres of which the stain check holds most slides for their colours, which may bias the cohort."""

    centres: list[str]
    held: int
    judged: int
    """The number of slides of those centres that have output, not counting duplicates."""
    command: str
    """The shell command that keeps the held slides."""

    @property
    def finding(self) -> str:
        return (
            f"The stain check holds most slides from {_join_names(self.centres)} for their colours: "
            f"{self.held:,} of {self.judged:,}."
        )

    @property
    def advice(self) -> str:
        """The sentence that leads up to the command."""
        return "If they are H&E, leaving them out biases the cohort. Look at them, and keep them with:"


def held_centres(rows: Sequence[SlideRow], dest: str) -> HeldCentres | None:
    """Return the centres of the dataset at `dest` whose slides are mostly held for their colours, if any."""
    judged = Counter(row.centre for row in rows if row.has_output and not row.duplicate_of)
    held = Counter(row.centre for row in rows if is_held_for_colour(row.held))
    if not (centres := sorted(centre for centre, count in held.items() if count > judged[centre] / 2)):
        return None
    options = " ".join(f"--keep-centre {_shell_word(centre)}" for centre in centres)
    command = f"stainops review {_shell_word(dest)} {options}"
    return HeldCentres(centres, sum(held[c] for c in centres), sum(judged[c] for c in centres), command)


def verdicts(
    slides: Group | None, centres: Sequence[Centre], held: HeldCentres | None = None
) -> list[Finding]:
    """Return the report's main findings, starting with its headline.

    A centre that is mostly held, or has no usable slide, makes the headline, however the others came out.
    """
    colour = overall(slides, sum(centre.counts.total() for centre in centres))
    failed = [centre.name for centre in centres if centre.all_failed]
    unusable = [centre.name for centre in centres if not (centre.usable or centre.all_failed)]
    unusable = [name for name in unusable if not (held and name in held.centres)]
    losses = []
    if failed:
        losses.append(Finding("doubt", f"Every slide from {_join_names(failed)} failed."))
    if unusable:
        losses.append(Finding("doubt", f"No slide from {_join_names(unusable)} is usable."))
    rest = [*losses, colour] if slides else [colour, *losses]
    return [Finding("doubt", held.finding), *rest] if held else rest


def overall(slides: Group | None, total: int) -> Finding:
    """Say whether the usable slides look more alike, by both the spread of colour and the CV of NMI.

    `total` is the number of slides of any status.
    """
    if slides is None:
        return Finding("doubt", "No slide is usable yet.")
    if len(slides.rows) < total / 2:
        return Finding("doubt", "Most slides are not usable.")
    nmi, spread = slides.nmi_summary, slides.spread
    if nmi.nmi_before_cv is None or nmi.nmi_after_cv is None:
        return Finding("neutral", "One slide is usable, so there is nothing to compare it with yet.")
    if max(spread) < _JUST_VISIBLE:
        return Finding("neutral", "The slides were alike in colour already, and still are.")
    changes = [spread, BeforeAfter(nmi.nmi_before_cv, nmi.nmi_after_cv)]
    if all(after < _MUCH_LESS * before for before, after in changes):
        return Finding("good", "The slides now look much more alike.")
    if not any(after < _LESS * before for before, after in changes):
        return Finding("doubt", "The slides look no more alike than before.")
    if any(after > _MORE * before for before, after in changes):
        return Finding("doubt", "The slides look more alike by one measure, and less by the other.")
    return Finding("good", "The slides now look more alike.")


def about_centres(centres: Grouping) -> Finding:
    """Say whether colour still reveals a slide's centre, which normalisation should hide."""
    if centres.prediction is None:
        return Finding("neutral", "There are too few centres or patients to tell if colour shows the centre.")
    before, after = centres.prediction
    fell = after.is_clearly_below(before)
    if after.beats_chance and fell:
        if after.lead_over_chance < _NEARLY_GONE * before.lead_over_chance:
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
    """Say whether the labels still differ in colour, which normalisation should preserve."""
    if labels.prediction is None:
        return Finding("neutral", "There are too few labels or patients to tell if the labels differ.")
    before, after = labels.prediction
    fell = after.is_clearly_below(before)
    if after.beats_chance:
        if fell and after.lead_over_chance < _MUCH_LOST * before.lead_over_chance:
            return Finding("doubt", "The labels still differ in colour, but much less than they did.")
        return Finding("good", "The labels differ in colour after normalisation.")
    if before.beats_chance and fell:
        return Finding("doubt", "The labels differed in colour before, and no longer clearly do.")
    if before.beats_chance:
        return Finding("neutral", "Too few patients to tell if the labels still differ, as they did.")
    return Finding("neutral", "Colour alone does not clearly tell the labels apart, before or after.")


def about_confounding(confounding: Confounding | None) -> list[Finding]:
    """Say that the centre predicts the target, if it does."""
    return [Finding("doubt", confounding.finding)] if confounding and confounding.is_confounded else []


def why_keeping_fails(row: SlideRow) -> str | None:
    """Say why a decision to keep a slide does not make it usable, or return None if it does or may."""
    if row.status == "failed":
        return "Keeping it cannot help, because it failed. Mend the cause, and run again."
    if row.status == "rejected":
        return "Keeping it cannot help, because it cannot be normalised." if OVERRULED in row.flags else None
    is_held_anyway = row.decision == "keep" or row.held == OF_FORGOTTEN_PATIENT
    return f"Keeping it cannot help: {row.held}." if row.held and is_held_anyway else None


def change_in_words(before: float, after: float) -> str:
    """Return a relative change as a phrase, such as "60% less"."""
    if math.isclose(before, after, rel_tol=0.005, abs_tol=1e-9):
        return "as before"
    if after > 2 * before:
        return "over twice as much"
    return f"{abs(after - before) / before:.0%} {'less' if after < before else 'more'}"


def _shell_word(text: str) -> str:
    """Quote text for a shell. Characters that cannot be printed or copied are spelled as escapes."""
    if text.isprintable():
        return shlex.quote(text)
    letters = (chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in os.fsencode(text))
    return f"$'{''.join(letters)}'"


def _join_names(centres: Sequence[str]) -> str:
    """Return "a, b and c", or for a longer list "a, b and 3 other centres"."""
    if len(centres) > _MAX_NAMED:
        centres = [*centres[: _MAX_NAMED - 1], f"{len(centres) - _MAX_NAMED + 1:,} other centres"]
    return " and ".join(filter(None, [", ".join(centres[:-1]), centres[-1]]))
