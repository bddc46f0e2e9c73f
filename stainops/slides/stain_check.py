"""A few numbers about a slide's colours, from which H&E is told from other stains.

A colour is two shares of the optical density. Green's share is a third in grey, and about 0.43 in
haematoxylin and 0.55 in eosin. The tilt, red's share less blue's, is about 0.2 in haematoxylin and -0.2 in
eosin.

Whether each slide of a cohort may be stained with something other than H&E.

Other stains differ from H&E in different directions, so each family of them has a logistic regression of its
own, on two to four features. scripts/fit_stain_classifier.py fits them.

Stains as people write them, in a table and in the names of files.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from stainops.slides.masks.artefacts import Hue
from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Floats, Mask, Sample, optical_density

PIXELS = 40_000


class Evidence(NamedTuple):
    # The range of colours on the overview, where noise has been averaged out.
    pinkest: float
    """The 95th percentile of green's share. It is low without eosin."""
    warmest: float
    """The 0.2nd percentile of tilt. Eosin takes it below zero, if only in red cells."""
    median_tilt: float
    bluest: float
    """The 95th percentile of tilt."""
    # The densest tenth of the tissue at full resolution, which in H&E is nuclei.
    dense_green: float
    dense_tilt: float
    nuclear_shift: float
    """How much more it tilts to blue than the paler half does."""
    strength: float
    """The least total density in it."""


def stain_evidence(survey: Survey, native: Sample) -> dict[str, float]:
    """The fields of `Evidence`, or nothing if there is no tissue to measure."""
    chosen = np.flatnonzero(survey.tissue)
    if not (chosen.size and native.tissue.any()):
        return {}
    total, green, tilt = _colours(
        survey.overview.reshape(-1, 3)[chosen[:: chosen.size // PIXELS + 1]], survey
    )
    clear = total >= np.quantile(total, 0.3)  # The colour of a pale pixel is mostly noise.
    pinkest = float(np.quantile(green[clear], 0.95))
    warmest, median, bluest = np.quantile(tilt[clear], [0.002, 0.5, 0.95])

    total, green, tilt = _colours(native.colours(PIXELS), survey)
    middling, strength = np.quantile(total, [0.5, 0.9])
    dense, pale = total >= strength, total <= middling
    dense_green, dense_tilt = np.median(green[dense]), np.median(tilt[dense])
    shift = dense_tilt - np.median(tilt[pale])
    evidence = Evidence(pinkest, warmest, median, bluest, dense_green, dense_tilt, shift, strength)
    return {name: round(float(value), 4) for name, value in evidence._asdict().items()}


def _colours(pixels: RGB, survey: Survey) -> tuple[Floats, Floats, Floats]:
    hue = Hue.of(optical_density(pixels, survey.white))
    total = np.maximum(hue.total, 1e-3)
    return total, hue.green / total, hue.tilt / total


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


def _words(pattern: str) -> re.Pattern[str]:
    """Matches between anything but letters and digits: an underscore parts words too."""
    return re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", re.IGNORECASE)


_AND = r"[ ._&+/,-]*(?:and|und|et|en|y|e|n|amp;)?[ ._-]*"
_HE = _words(rf"\d*(?:h{_AND}e|ha?e?mat(?:o|ox|o[xks]+[iy]lin[ae]?)?{_AND}eo[sz]in[ae]?)(?:stain(?:ed)?)?\d*")
_NEGATION = _words("no|not|non")
_UNKNOWN = _words(r"unknown|unspecified|n/?a|nan|none|null|tbd|")

# What is hardly ever anything but a stain.
_STAIN = _words(
    r"ihc|immuno(?:stain|histo\w*?)?|h?-?dab|cish|sish|eber|d-?pas|pas(?:-?(?:d|ab|m))?|ab-?pas|gms|grocott"
    r"|masson|trichrom[ae]?|gomori|giemsa|mgg|papanicolaou|mucicarmine?|alcian(?:blue)?|congo(?:red)?"
    r"|(?:picro)?sirius(?:red)?|reticulin|retic|perls|prussian|ziehl|(?:van)?gieson|evg|verhoeff|orcein|movat"
    r"|toluidine|luxol|lfb|warthin|ki[ _-]?67|mib-?1|her-?2(?:neu)?|c-?erb-?b-?2|pd-?l-?1|pgr|pan-?ck"
    r"|(?:pan)?cytokeratin\d*|gfap|ttf-?1|cdx-?2|gata-?3|pax-?[58]|sox-?10|hmb-?45|melan-?a|mlh-?1|msh-?[26]"
    r"|ae1-?ae3|pms-?2|bcl-?[26]|amacr|phh3|foxp3|synaptophysin|chromogranin|vimentin|desmin|calretinin|napsin"
    r"|e-?cadherin|(?:beta|b)-?catenine?"
)
# What may as well be a person's initials, or the number of a patient, a slide or a disc.
_ABBREVIATION = _words(
    r"er|pr|sma|ema|cea|syn|chr|cga|nfp|pap|afb|zn|psr|ish|s-?100|p(?:16|40|53|57|63)|ck(?:5|7|8|14|18|19|20)"
    r"|cd(?:1a|3|4|5|8|10|15|20|21|23|30|31|34|38|44|45|56|68|79a|99|117|138|163)"
)
_NUMBERED = re.compile(r"(?<![^\W_])(p|s|cd|ck)-?\d+(?![^\W_])", re.IGNORECASE)
_CODE = _words(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|tcga-\w\w-\w{4}")
_COUNTED = re.compile(r"(?:patient|pat|pt|subject|case|sample|slide|scan|block|id)[\W_]+$", re.IGNORECASE)
_STATUS = re.compile(r"[ _-]?(?:pos|neg|low|high|status|amp|mut|wt|\+)", re.IGNORECASE)
_SUFFIX = re.compile(r"(?:\.[a-z][a-z0-9]{1,6}){1,2}$", re.IGNORECASE)


def is_stated(text: str | None) -> bool:
    """Whether a cell of the table's `stain` column says anything."""
    return text is not None and not _UNKNOWN.fullmatch(text.strip(" ?-."))


def is_he(text: str | None) -> bool:
    """Whether `text` names H&E and no other stain: `HE`, `H & E (frozen)`, `Hämatoxylin-Eosin`."""
    letters = unicodedata.normalize("NFKD", text or "")
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    others = (_NEGATION, _STAIN, _ABBREVIATION)
    return bool(_HE.search(plain)) and not any(words.search(plain) for words in others)


def named_stains(slide_ids: Sequence[str]) -> list[str | None]:
    """The stain other than H&E that each slide's file name gives, as it is written there."""
    names = [_CODE.sub("0", slide_id.rpartition("/")[2]) for slide_id in slide_ids]
    # Beside a p15 or a p17, a p16 is a number.
    numbered = (match for name in names for match in _NUMBERED.finditer(name))
    series = {_series(match) for match in numbered if not _ABBREVIATION.fullmatch(match[0])}
    return [_named_stain(name, series) for name in names]


def _named_stain(name: str, series: set[str]) -> str | None:
    found = [*_STAIN.finditer(name), *(m for m in _ABBREVIATION.finditer(name) if _is_marker(m, series))]
    # The slides of `HER2_positive_07` are H&E of patients who have that status.
    stains = [match[0] for match in found if not _STATUS.match(name, match.end())]
    return stains[0] if stains and not _HE.search(name) else None


def _is_marker(word: re.Match[str], series: set[str]) -> bool:
    """A laboratory writes the stain after the case: `B24-117_ER`, but not `ER-0117`."""
    before, after = word.string[: word.start()], _SUFFIX.sub("", word.string[word.end() :])
    follows_case = any(map(str.isdigit, before)) or bool(before and not after and not _COUNTED.search(before))
    return follows_case and not (_NUMBERED.fullmatch(word[0]) and _series(word) in series)


def _series(word: re.Match[str]) -> str:
    """What the names in one series share: all that precedes the number, less other numbers."""
    return re.sub(r"\d+", "", word.string[: word.end()]).casefold()
