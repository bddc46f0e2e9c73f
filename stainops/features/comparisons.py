"""Compare an encoder's features of the same tiles under several preprocessings, and recommend one.

`estimate_measures` applies the probes to one set of features. `compare` sets the results against those of
raw tiles, and `recommend` chooses among the preprocessings by the measure that matters most to a model.
"""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from stainops.report import probes
from stainops.report.audit import NORMALIZED, RAW, TITLES, Comparison, Measure, Recommendation
from stainops.report.probes import Design, Estimate
from stainops.report.shortcut import share_regained, shortcut_test
from stainops.settings import Match
from stainops.stains.density import Floats

T = TypeVar("T")

Estimates = dict[str, Estimate]
"""The measures that could be taken on one set of features, by their keys in `TITLES`."""

_OF_ACCURACY = ("shortcut_auc", "fair_auc", "label_auc")
_LEAST_GAIN_WITHOUT_CENTRE = 0.01  # in AUC
_NEEDS = {
    "The shortcut test": ("shortcut_auc", "two centres that each have two classes"),
    "The label AUC at a centre left out": ("label_auc", "a centre with two classes, and two at the others"),
    "The robustness index": ("robustness", "a class at two centres, and two classes at one centre"),
}


def estimate_measures(features: Floats, design: Design) -> Estimates:
    """Probe the (tiles, d) features of one preprocessing."""
    features = probes.standardise(features)
    learn = partial(probes.logistic_regression, features, design.label)
    confounded, fair = shortcut_test(learn, design)
    estimates = {
        "shortcut_auc": confounded,
        "fair_auc": fair,
        "label_auc": probes.mean_auc(probes.label_probabilities(learn, design), design),
        "robustness": probes.robustness_index(features, design),
        "centre_guessed": probes.centre_accuracy(features, design),
    }
    return {field: estimate for field, estimate in estimates.items() if estimate}


def compare(name: str, raw: Estimates, normalized: Estimates) -> Comparison:
    """Return the effect of the preprocessing `name` on each measure."""
    centres = raw["centre_guessed"].groups
    shows_centre = any(both["centre_guessed"].score().low > 1 / centres for both in (raw, normalized))
    # Features that do not reveal the centre have none to hide. A change in how they group is then noise, and
    # only a sizeable gain in accuracy is a reason to normalise.
    least_gain = 0 if shows_centre else _LEAST_GAIN_WITHOUT_CENTRE
    better = {field: _better(field) * (shows_centre or field in _OF_ACCURACY) for field in TITLES}
    measures = {
        field: Measure.of(raw[field], normalized[field], better[field], least_gain)
        for field in raw.keys() & normalized.keys()
    }
    regained = None
    if (
        shows_centre
        and "fair_auc" in raw
        and Measure.of(raw["shortcut_auc"], raw["fair_auc"], 1).effect == "helped"
    ):
        regained = share_regained(raw["shortcut_auc"], normalized["shortcut_auc"], normalized["fair_auc"])
    return Comparison(name=name, centres=centres, shows_centre=shows_centre, regained=regained, **measures)


def explain_missing(comparison: Comparison, design: Design) -> list[str]:
    """Return a sentence for each measure that could not be taken, which says what it needs."""
    if not design.label.any():
        lack = "the index has no such labels; give them with --table, or with `stainops tiles --annotations`"
    else:
        lack = "the sample has too few" if design.has_rival_label.any() else "each centre has a single class"
    return [
        f"{title} was not taken. It needs {need}, and {lack}."
        for title, (field, need) in _NEEDS.items()
        if field not in comparison.measures()
    ]


def recommend(
    comparisons: Mapping[str, Comparison], estimates: Mapping[str, Estimates], match: Match
) -> Recommendation:
    """Choose among the preprocessings, by the first measure in `TITLES` that a harmless one improves.

    A preprocessing is harmless if it lowers no AUC clearly. The dataset's own is kept unless another is
    clearly better, because a change costs a new run. `match` is the dataset's own, under either of its names.
    """
    comparisons, estimates = _own_as_normalized(comparisons, match), _own_as_normalized(estimates, match)
    harmful = [name for name, comparison in comparisons.items() if _lowers_an_auc(comparison)]
    warnings = [f"With {_listed(harmful)}, the label is predicted clearly worse than from raw tiles."]
    warnings = warnings if harmful else []
    if NORMALIZED not in comparisons:
        warnings.append("This dataset's own match was not compared; add normalized to --compare.")
    for field in TITLES:
        harmless = {
            name: each.measures().get(field) for name, each in comparisons.items() if name not in harmful
        }
        scored = {name: measure for name, measure in harmless.items() if measure}
        if helpful := [name for name, measure in scored.items() if measure.effect == "helped"]:
            best = max(helpful, key=lambda name: _better(field) * scored[name].normalized.value)
            level = [name for name in scored if not _beats(estimates[best], estimates[name], field)]
            choice = NORMALIZED if NORMALIZED in level and NORMALIZED in helpful else best
            reasons = _reasons(comparisons[choice], field, [name for name in level if name != choice])
            advice = (
                "Keep this dataset's normalisation." if choice == NORMALIZED else f"Use --match {choice}."
            )
            return Recommendation(choice=choice, advice=advice, reasons=reasons + warnings)
    if NORMALIZED in harmful:
        return Recommendation(choice=RAW, advice="Use raw tiles with this encoder.", reasons=warnings)
    reason = (
        "No preprocessing did clearly better than raw tiles, though more patients might show a difference."
    )
    if not any(comparison.shows_centre for comparison in comparisons.values()):
        reason = "The features do not clearly reveal the centre, and no AUC rose by much."
    advice = "This sample gives no reason to change the preprocessing."
    return Recommendation(choice=None, advice=advice, reasons=[reason, *warnings])


def _own_as_normalized(by_name: Mapping[str, T], match: Match) -> dict[str, T]:
    return {NORMALIZED if name == match else name: each for name, each in by_name.items()}


def _reasons(chosen: Comparison, field: str, rivals: list[str]) -> list[str]:
    """Return the sentences that say what the measure `field` shows of the choice, and what it does not."""
    measure = chosen.measures()[field]
    title = TITLES[field][0].lower() + TITLES[field][1:]
    reasons = [
        f"Against raw tiles, it takes the {title} from {measure.raw.value:.2f} to "
        f"{measure.normalized.value:.2f}, a change of {measure.change:+.3f}."
    ]
    if not chosen.measures().keys() & set(_OF_ACCURACY):
        reasons.append("Accuracy could not be measured, so it may hide some of the label with the centre.")
    elif field not in _OF_ACCURACY:
        reasons.append("That shows less of the centre in the features, but no clear gain in accuracy.")
    if rivals:
        reasons.append(f"On that measure, this sample cannot tell it from {_listed(rivals)}.")
    return reasons


def _better(field: str) -> int:
    """Return 1 if a higher value of a measure is better, and -1 if a lower one is."""
    return -1 if field == "centre_guessed" else 1


def _beats(one: Estimates, other: Estimates, field: str) -> bool:
    return Measure.of(other[field], one[field], _better(field)).effect == "helped"


def _lowers_an_auc(comparison: Comparison) -> bool:
    return any(
        field in _OF_ACCURACY and each.effect == "hurt" for field, each in comparison.measures().items()
    )


def _listed(names: list[str]) -> str:
    return " or ".join("this dataset's match" if name == NORMALIZED else f"--match {name}" for name in names)
