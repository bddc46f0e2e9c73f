"""Whether each slide of a cohort may be stained with something other than H&E.

Other stains differ from H&E in different directions, so each family of them has a logistic regression of its
own, on two to four features. scripts/fit_stain_classifier.py fits them.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from stainops.slides.stain_evidence import Evidence
from stainops.slides.stain_names import is_he, is_stated, named_stains
from stainops.stains.density import Floats, Mask


class Family(NamedTuple):
    doubt: str
    features: tuple[str, ...]
    possible: Callable[[Evidence], bool]
    """A regression knows nothing beyond its examples, so it judges only the slides that could be its own."""


MIN_STRENGTH = 0.3  # A weaker slide is too noisy for the finer differences.
FAMILIES = {
    "no eosin": Family(
        "it shows little eosin, as in immunohistochemistry", ("pinkest", "dense_green"), lambda _: True
    ),
    "magenta": Family(
        "it is purple or magenta throughout, as in PAS",
        ("warmest", "nuclear_shift"),
        lambda seen: seen.strength > MIN_STRENGTH and seen.nuclear_shift < 0.1,
    ),
    "dull": Family(
        "its darkest parts are duller than nuclei, as with a chromogen or silver",
        ("pinkest", "median_tilt", "dense_green", "nuclear_shift"),
        lambda seen: seen.strength > MIN_STRENGTH and seen.dense_green < 0.47 and seen.nuclear_shift < 0.15,
    ),
    "blue": Family(
        "it has blue that is not in its darkest parts, as with a trichrome or a red chromogen",
        ("bluest", "dense_green", "dense_tilt", "nuclear_shift"),
        lambda seen: seen.strength > 1.5 * MIN_STRENGTH and seen.bluest > 0.12,
    ),
}
WEIGHTS_FILE = "stain_classifier.json"
Weights = Mapping[str, Mapping[str, float]]
"""For each family, the weight of each feature in its log-odds, and the `bias`."""

MIN_PEERS = 8  # Fewer slides do not show what is usual at a centre.
USUAL_SDS = 3  # Each further SD from the centre's median adds one to the log-odds,
MAX_SWAY = 3  # up to this. Being like one's centre takes nothing off, as that let PAS through.
_MAD_TO_SD = 1.4826
_FIELDS = set(Evidence._fields)  # Another release may have measured others.


def stain_doubts(
    slide_ids: Sequence[str],
    centres: Sequence[str],
    evidence: Sequence[Mapping[str, float] | None],
    stains: Sequence[str | None],
) -> list[str | None]:
    """Why each slide's stain is in doubt, or None. `stains` are the cohort table's, and decide."""
    by_table = {s: None if is_he(s) else f"the cohort table says {s}" for s in set(stains) if is_stated(s)}
    by_name = [stain and f"its name says {stain}" for stain in named_stains(slide_ids)]
    by_colour = colour_doubts(centres, evidence, _fitted())
    return [
        by_table.get(stain, name or colour)
        for stain, name, colour in zip(stains, by_name, by_colour, strict=True)
    ]


def colour_doubts(
    centres: Sequence[str], evidence: Sequence[Mapping[str, float] | None], weights: Weights
) -> list[str | None]:
    """What speaks against H&E in each slide's colours, by themselves and beside those of its centre."""
    known = [Evidence(**seen) if seen and seen.keys() == _FIELDS else None for seen in evidence]
    alone = log_odds(known, weights)
    possible = np.array(
        [[bool(seen and f.possible(seen)) for f in FAMILIES.values()] for seen in known], bool
    )
    possible = possible.reshape(alone.shape)
    doubted = (possible & (alone > 0)).any(axis=1)

    odds = alone.copy()
    members = defaultdict(list)
    for number, (centre, seen) in enumerate(zip(centres, known, strict=True)):
        if seen:
            members[centre].append(number)
    for slides in members.values():
        odds[slides] += _sway(alone[slides], doubted[slides])
    odds[~possible] = -np.inf
    doubts = [family.doubt for family in FAMILIES.values()]
    return [
        None if most <= 0 else doubts[family] + ("" if by_itself else ", unlike the rest of its centre")
        for family, most, by_itself in zip(odds.argmax(axis=1), odds.max(axis=1), doubted, strict=True)
    ]


def log_odds(evidence: Sequence[Evidence | None], weights: Weights) -> Floats:
    """(slide, family): of that family against H&E."""
    blank = (np.nan,) * len(_FIELDS)
    values = np.array([seen or blank for seen in evidence]).reshape(-1, len(_FIELDS))
    slopes = [[weights[family].get(name, 0) for family in FAMILIES] for name in Evidence._fields]
    return values @ np.array(slopes) + np.array([weights[family]["bias"] for family in FAMILIES])


def _sway(odds: Floats, doubted: Mask) -> Floats:
    """What a centre's own H&E adds to the log-odds of its slides. A centre with little of it has no say."""
    peers = odds[~doubted]
    if len(peers) < max(MIN_PEERS, len(odds) / 2):
        return np.zeros_like(odds)
    usual = np.median(peers, axis=0)
    spread = np.maximum(_MAD_TO_SD * np.median(abs(peers - usual), axis=0), 1)
    return np.clip((odds - usual) / spread - USUAL_SDS, 0, MAX_SWAY)


@cache
def _fitted() -> Weights:
    weights: Weights = json.loads((files(__package__) / WEIGHTS_FILE).read_text())
    return weights
