"""The results of `stainops audit`, which say how each preprocessing did against raw tiles for an encoder.

`features.comparisons` computes the figures. This module stores them, and words them for the report and the
CLI. The latest audit is DEST/audit.json, and the earlier ones are in DEST/audits.
"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, Self

from pydantic import ValidationError, computed_field

from stainops.digests import digest
from stainops.models import Frozen
from stainops.report.probes import Estimate, Score
from stainops.storage import Location, remove_partial_files
from stainops.tiles.bags.encoder_record import EncoderRecord

Effect = Literal["helped", "hurt", "no difference"]
Verdict = Literal["helped", "hurt", "mixed", "no difference"]

RAW, NORMALIZED = "raw", "normalized"
"""The preprocessings that are not named after a match: none at all, and the dataset's own."""
TITLES = {
    "shortcut_auc": "Label AUC after confounded training",
    "fair_auc": "Label AUC after fair training",
    "label_auc": "Label AUC at a centre left out",
    "robustness": "Robustness index",
    "centre_guessed": "Centre guessed",
}
"""The measures by their fields in a `Comparison`, with those that matter most to a model first."""

_LATEST, _EARLIER = "audit.json", "audits"
_MIN_CHANGE = 0.01  # A smaller change counts as no difference, however narrow its interval is.
_HEADLINES: dict[Verdict, str] = {
    "helped": "helped",
    "hurt": "hurt",
    "mixed": "helped in one way, and hurt in another",
    "no difference": "made no difference that this sample can show",
}


class Measure(Frozen):
    """One measure on raw and on normalised tiles, and the effect that normalising had on it."""

    raw: Score
    normalized: Score
    change: Score
    effect: Effect

    @classmethod
    def of(cls, raw: Estimate, normalized: Estimate, better: int, least_gain: float = 0) -> Self:
        """Compare two estimates on the same patients.

        `better` is 1 if a higher value is better, -1 if a lower one is, and 0 if any change is to be ignored.
        A change for the better counts only if its whole interval lies beyond `least_gain`.
        """
        change = normalized.change_from(raw)
        effect: Effect = "no difference"
        worst, best = sorted((change.low * better, change.high * better))
        if abs(change.value) >= _MIN_CHANGE:
            effect = "helped" if worst > least_gain else "hurt" if best < 0 else effect
        return cls(raw=raw.score(), normalized=normalized.score(), change=change, effect=effect)


class Comparison(Frozen):
    """The measures of one preprocessing against raw tiles. Those that could not be taken are None."""

    name: str = NORMALIZED
    """Either "normalized", for the dataset's own match, or the name of a match."""
    centres: int
    shows_centre: bool
    """Whether a probe guesses the centre better than chance, from raw or from normalised tiles."""
    centre_guessed: Measure
    robustness: Measure | None = None
    label_auc: Measure | None = None
    shortcut_auc: Measure | None = None
    fair_auc: Measure | None = None
    regained: Score | None = None
    """The share of the AUC lost to confounded training that is won back. It is None if none was lost."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        effects = {measure.effect for measure in self.measures().values()} - {"no difference"}
        return "mixed" if len(effects) > 1 else effects.pop() if effects else "no difference"

    @property
    def headline(self) -> str:
        subject = "Normalising" if self.name == NORMALIZED else f"Normalising with --match {self.name}"
        return f"{subject} {_HEADLINES[self.verdict]}."

    @property
    def tone(self) -> str:
        """The CSS class that colours the verdict in the report."""
        return {"helped": "good", "no difference": "neutral"}.get(self.verdict, "doubt")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[str]:
        """The result of each measure, as a sentence."""
        return list(self._findings())

    def measures(self) -> dict[str, Measure]:
        """Return the measures that were taken, by their keys in `TITLES`."""
        return {field: measure for field in TITLES if (measure := getattr(self, field))}

    def _findings(self) -> Iterator[str]:
        if self.shows_centre:
            guess = self.centre_guessed
            amount = {"helped": "less", "hurt": "more", "no difference": "about as much"}[guess.effect]
            still = "still" if guess.normalized.low > 1 / self.centres else "no longer clearly"
            yield f"Normalised, the features give away {amount} of the centre, which {still} shows."
        else:
            yield "The centre is not guessed clearly better than by chance, from raw or normalised tiles."
        if self.robustness and self.robustness.effect != "no difference":
            amount = "more" if self.robustness.effect == "helped" else "less"
            yield f"Tiles group {amount} by their label, and not by their centre."
        how = {"helped": "better", "hurt": "worse", "no difference": "neither clearly better nor worse"}
        if self.label_auc:
            yield f"At a centre left out, the label is predicted {how[self.label_auc.effect]}."
        if shortcut := self.shortcut_auc:
            yield f"After confounded training, the label is predicted {how[shortcut.effect]}."
            if shortcut.effect == "helped" and self.regained:
                yield f"That regains {self.regained:.0%} of what such training costs."


class Recommendation(Frozen):
    """The preprocessing that an audit advises, and why."""

    choice: str | None
    """The name of a preprocessing, which may be "raw". It is None if the sample gives no reason to choose."""
    advice: str
    reasons: list[str]

    def command(self, source: str = "SOURCE", dest: str = "DEST", encoder: str = "--encoder NAME") -> str:
        """Return the command that acts on the advice. `encoder` is the options that choose the encoder."""
        source, dest = shlex.quote(source), shlex.quote(dest)
        if self.choice in (None, NORMALIZED, RAW):
            return f"stainops embed {dest} {encoder}{' --pixels raw' if self.choice == RAW else ''}"
        return f"stainops run {source} NEW --like {dest} --match {self.choice}"


class Audit(Comparison):
    """The result of an audit. It names no slide, patient or centre.

    Its own measures are those of the first preprocessing that was compared, and `comparisons` has them all.
    """

    encoder: str
    revision: str
    encoder_record: EncoderRecord | None = None
    index: str
    """The path within DEST of the tile index that was sampled."""
    seed: int
    made: str
    """The time of the audit in UTC, in ISO 8601 format."""
    tiles: int
    patients: int
    classes: int
    others: list[Comparison] = []
    not_measured: list[str] = []
    """A sentence for each measure or preprocessing that is missing, which says why."""
    confounding: str | None = None
    """A warning, if the centre predicts the target in the whole cohort."""
    recommendation: Recommendation | None = None
    """It is None only in an audit of format 2."""
    notices: list[str]

    @property
    def comparisons(self) -> dict[str, Comparison]:
        return {comparison.name: comparison for comparison in (self, *self.others)}

    def table(self) -> list[list[str]]:
        """Return the rows of a table of every measure and preprocessing, beginning with its headings."""
        rows = [["Measure", "Tiles", "Score (95% interval)", "Change from raw", "Effect"]]
        for field, first in self.measures().items():
            chance = f" (chance {1 / self.centres:.2f})" if field == "centre_guessed" else ""
            rows.append([TITLES[field] + chance, RAW, f"{first.raw:.3f}", "", ""])
            for name, comparison in self.comparisons.items():
                if measure := comparison.measures().get(field):
                    scores = f"{measure.normalized:.3f}", f"{measure.change:+.3f}"
                    rows.append(["", name, *scores, measure.effect])
        return rows


def store_audit(root: Location, audit: Audit) -> None:
    """Write audit.json, after copying the audit that it holds to the folder of earlier ones."""
    if (content := (root / _LATEST).read_if_present()) and (earlier := _parse(content)):
        (root / f"{_EARLIER}/{earlier.made[:10]}-{digest(earlier.made)[:8]}.json").write(content)
    (root / _LATEST).write(audit.model_dump_json(indent=2).encode())


def read_audits(root: Location) -> list[Audit]:
    """Return a dataset's audits, the latest first. A damaged one is left out, and cannot stop the report."""
    audits = root.each(lambda file: _parse(file.read_if_present()), _files(root))
    by_time = {audit.made: audit for audit in audits if audit}  # A kill may leave one in both places.
    return [by_time[made] for made in sorted(by_time, reverse=True)]


def forget_in_audits(root: Location, is_forgotten: Callable[[str], bool]) -> None:
    """Remove the notices that name what is forgotten. An audit of format 2 may name a patient's centre."""
    for file in _files(root):
        remove_partial_files(file)
        if (audit := _parse(file.read_if_present())) and any(map(is_forgotten, audit.notices)):
            notices = [notice for notice in audit.notices if not is_forgotten(notice)]
            file.write(audit.replace(notices=notices).model_dump_json(indent=2).encode())


def _files(root: Location) -> list[Location]:
    return [root / _LATEST, *(entry.location for entry in (root / _EARLIER).entries())]


def _parse(content: bytes | None) -> Audit | None:
    with suppress(ValidationError):
        return Audit.model_validate_json(content or b"")
    return None
