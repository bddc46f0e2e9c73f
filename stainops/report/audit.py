"""audit.json: the result of `stainops audit`, which says whether normalising helped an encoder.

`features.audit` computes the figures. This module stores them, and words them for the report and the CLI.
"""

from contextlib import suppress
from typing import Literal, Self

from pydantic import ValidationError, computed_field

from stainops.models import Frozen
from stainops.report.probes import Estimate, Score
from stainops.storage import Location
from stainops.tiles.bags.encoder_record import EncoderRecord

Effect = Literal["helped", "hurt", "no difference"]
Verdict = Literal["helped", "hurt", "mixed", "no difference"]

_FILE = "audit.json"
_MIN_CHANGE = 0.01  # A smaller change counts as no difference, however narrow its interval is.
_HEADLINES: dict[Verdict, str] = {
    "helped": "Normalising helped.",
    "hurt": "Normalising hurt.",
    "mixed": "Normalising helped in one way, and hurt in another.",
    "no difference": "Normalising made no difference that this sample can show.",
}


class Measure(Frozen):
    """One measure of an audit on raw and on normalised tiles, and the effect that normalising had on it."""

    raw: Score
    normalized: Score
    change: Score
    effect: Effect

    @classmethod
    def of(cls, raw: Estimate | None, normalized: Estimate | None, better: int) -> Self | None:
        """Compare two estimates, or return None if either is missing.

        `better` is 1 if a higher value is better, -1 if a lower one is, and 0 if any change is to be ignored.
        """
        if raw is None or normalized is None:
            return None
        change = normalized.change_from(raw)
        effect: Effect = "no difference"
        if (change.low > 0 or change.high < 0) and abs(change.value * better) >= _MIN_CHANGE:
            effect = "helped" if change.value * better > 0 else "hurt"
        return cls(raw=raw.score(), normalized=normalized.score(), change=change, effect=effect)

    def formatted_scores(self) -> list[str]:
        """Return the raw score, the normalised score and the change as text, each with its interval."""
        signed = (self.raw, ""), (self.normalized, ""), (self.change, "+")
        return [f"{s.value:{sign}.3f} ({s.low:{sign}.2f} to {s.high:{sign}.2f})" for s, sign in signed]


class Audit(Frozen):
    """The result of an audit, as stored in audit.json. It names no slide or patient."""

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
    centres: int
    classes: int
    shows_centre: bool
    """Whether a probe guesses the centre better than chance, from raw or from normalised tiles."""
    centre_guessed: Measure
    robustness: Measure | None
    label_auc: Measure | None
    notices: list[str]

    @classmethod
    def read(cls, root: Location) -> Self | None:
        """Return a dataset's audit, or None if it is missing or damaged, which must not stop the report."""
        with suppress(ValidationError):
            return cls.model_validate_json((root / _FILE).read_if_present() or b"")
        return None

    def write(self, root: Location) -> None:
        (root / _FILE).write(self.model_dump_json(indent=2).encode())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        effects = {measure.effect for _, measure in self.measures()} - {"no difference"}
        return "mixed" if len(effects) > 1 else effects.pop() if effects else "no difference"

    @property
    def headline(self) -> str:
        return _HEADLINES[self.verdict]

    @property
    def tone(self) -> str:
        """The CSS class that colours the verdict in the report."""
        return {"helped": "good", "no difference": "neutral"}.get(self.verdict, "doubt")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[str]:
        """The result of each measure, as a sentence."""
        sentences = ["The centre is not guessed clearly better than by chance, from raw or normalised tiles."]
        if self.shows_centre:
            guess = self.centre_guessed
            amount = {"helped": "less", "hurt": "more", "no difference": "about as much"}[guess.effect]
            still = "still" if guess.normalized.low > 1 / self.centres else "no longer clearly"
            sentences = [f"Normalised, the features give away {amount} of the centre, which {still} shows."]
        if self.robustness and self.robustness.effect != "no difference":
            amount = "more" if self.robustness.effect == "helped" else "less"
            sentences.append(f"Tiles group {amount} by their label, and not by their centre.")
        if self.label_auc:
            how = {"helped": "better", "hurt": "worse", "no difference": "neither clearly better nor worse"}
            sentences.append(f"At a centre left out, the label is predicted {how[self.label_auc.effect]}.")
        return sentences

    def measures(self) -> list[tuple[str, Measure]]:
        """Return the measures that the sample allowed, each with its title."""
        titles = {
            f"Centre guessed (chance {1 / self.centres:.2f})": self.centre_guessed,
            "Robustness index": self.robustness,
            "Label AUC at a centre left out": self.label_auc,
        }
        return [(title, measure) for title, measure in titles.items() if measure]
