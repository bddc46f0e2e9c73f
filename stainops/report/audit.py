"""audit.json: whether normalising helped an encoder, in figures and in words."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, Self

from pydantic import ValidationError, computed_field

from stainops.models import Frozen
from stainops.report.probes import Score
from stainops.storage import Location

Effect = Literal["helped", "hurt", "no difference"]
Verdict = Literal["helped", "hurt", "mixed", "no difference"]

NEGLIGIBLE = 0.01

_HEADLINES: dict[Verdict, str] = {
    "helped": "Normalising helped.",
    "hurt": "Normalising hurt.",
    "mixed": "Normalising helped in one way, and hurt in another.",
    "no difference": "Normalising made no difference that this sample can show.",
}


class Measure(Frozen):
    """Each score has its 95% interval over patients."""

    raw: Score
    normalized: Score
    change: Score
    effect: Effect

    @classmethod
    def of(cls, raw: Score, normalized: Score, change: Score, better: int) -> Self:
        """`better` is 1 if more is better, -1 if less is, and 0 if a change means nothing."""
        is_clear = (change.low > 0 or change.high < 0) and abs(change.value * better) >= NEGLIGIBLE
        effect: Effect = (
            "no difference" if not is_clear else "helped" if change.value * better > 0 else "hurt"
        )
        return cls(raw=raw, normalized=normalized, change=change, effect=effect)

    def in_words(self) -> list[str]:
        """Raw, normalised and the change, each with its interval."""
        signed = (self.raw, ""), (self.normalized, ""), (self.change, "+")
        return [f"{s.value:{sign}.3f} ({s.low:{sign}.2f} to {s.high:{sign}.2f})" for s, sign in signed]


class Audit(Frozen):
    """It names no slide or patient."""

    encoder: str
    revision: str
    index: str
    seed: int
    made: str
    tiles: int
    patients: int
    centres: int
    classes: int
    shows_centre: bool
    """Whether the centre is guessed better than by chance, from either kind of pixels."""
    centre_guessed: Measure
    robustness: Measure | None
    label_auc: Measure | None
    notices: list[str]

    @staticmethod
    def file(root: Location) -> Location:
        return root / "audit.json"

    @classmethod
    def read(cls, root: Location) -> Self | None:
        """None also if it is damaged, which must not keep a report from being written."""
        with suppress(ValidationError):
            return cls.model_validate_json(cls.file(root).read_if_present() or b"")
        return None

    def write(self, root: Location) -> None:
        self.file(root).write(self.model_dump_json(indent=2).encode())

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
        return {"helped": "good", "no difference": "neutral"}.get(self.verdict, "doubt")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[str]:
        return list(self._findings())

    def measures(self) -> list[tuple[str, Measure]]:
        titles = {
            f"Centre guessed (chance {1 / self.centres:.2f})": self.centre_guessed,
            "Robustness index": self.robustness,
            "Label AUC at a centre left out": self.label_auc,
        }
        return [(title, measure) for title, measure in titles.items() if measure]

    def _findings(self) -> Iterator[str]:
        if self.shows_centre:
            guess = self.centre_guessed
            much = {"helped": "less", "hurt": "more", "no difference": "about as much"}[guess.effect]
            left = "still" if guess.normalized.low > 1 / self.centres else "no longer clearly"
            yield f"Normalised, the features give away {much} of the centre, which {left} shows."
        else:
            yield "The centre is not guessed clearly better than by chance, from raw or normalised tiles."
        if self.robustness and self.robustness.effect != "no difference":
            more = "more" if self.robustness.effect == "helped" else "less"
            yield f"Tiles group {more} by their label, and not by their centre."
        if self.label_auc:
            how = {"helped": "better", "hurt": "worse", "no difference": "neither clearly better nor worse"}
            yield f"At a centre left out, the label is predicted {how[self.label_auc.effect]}."
