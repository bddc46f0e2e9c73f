"""The stain check: whether a slide may be stained with something other than H&E.

`stain_doubts` consults the cohort table first, then the file's name, and last the slide's colours, which
`stain_evidence` sums up in a few numbers. Other stains differ from H&E in different directions, so each
family of them has its own logistic regression on a few of those numbers.
scripts/fit_stain_classifier.py fits the regressions.

A colour is described by two shares of its total optical density. Green's share is a third in grey, about 0.43
in haematoxylin and 0.55 in eosin. The tilt, which is red's share minus blue's, is about 0.2 in haematoxylin
and -0.2 in eosin.
"""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from stainops.slides.masks.artefacts import Hue
from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Floats, Sample

IN_DOUBT = "stain in doubt: "
"""The words that come before a doubt, in the reason why a slide is held."""

_MAX_MEASURED_PIXELS = 40_000


class Evidence(NamedTuple):
    """The colour statistics of a slide that tell H&E from other stains.

    The range of colours is measured on the overview, where noise has been averaged out. The densest tenth of
    the tissue, which in H&E is nuclei, is measured at full resolution.
    """

    pinkest: float
    """The 95th percentile of green's share on the overview. It is low without eosin."""
    warmest: float
    """The 0.2nd percentile of tilt on the overview. Eosin takes it below zero, if only in red blood cells."""
    median_tilt: float
    """The median of tilt on the overview."""
    bluest: float
    """The 95th percentile of tilt on the overview."""
    dense_green: float
    """The median of green's share in the densest tenth of the tissue."""
    dense_tilt: float
    """The median of tilt in the densest tenth of the tissue."""
    nuclear_shift: float
    """The median tilt of the densest tenth of the tissue, minus that of the paler half."""
    strength: float
    """The 90th percentile of the tissue's optical density, summed over the three channels."""
    median_green: float
    """The median of green's share on the overview. Pigment and a few dark nuclei do not move it."""
    warm_green: float
    """Green's share in the warmest twentieth of the overview, which is high in eosin and low in DAB."""
    blue_green: float
    """Green's share in the bluest twentieth of the overview. In H&E, even nuclei take up some eosin."""
    pink_tilt: float
    """The tilt of the pinkest twentieth of the overview."""
    dull_tilt: float
    """The tilt of the least pink twentieth of the overview, which in H&E is haematoxylin."""


FAMILIES = {
    "no eosin": "it shows little eosin, as in immunohistochemistry",
    "magenta": "it is purple or magenta throughout, as in PAS",
    "dull": "it is red with no violet nuclei, as with a chromogen or silver",
    "blue": "it has blue that is not in its darkest parts, as with a trichrome or a red chromogen",
}
"""The groups of stains that differ from H&E in the same way, each with the doubt that is reported."""

WEIGHTS_FILE = "stain_classifier.json"
Weights = Mapping[str, Mapping[str, float]]
"""A classifier: for each family, a `bias`, and a weight for each measure that its regression uses."""


def _whole_words(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches whole words in any case. An underscore also separates words."""
    return re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", re.IGNORECASE)


_AND = r"[ ._&+/,-]*(?:and|und|et|en|y|e|n|amp;)?[ ._-]*"
_HE = _whole_words(
    rf"\d*(?:h{_AND}e|ha?e?mat(?:o|ox|o[xks]+[iy]lin[ae]?)?{_AND}eo[sz]in[ae]?)(?:stain(?:ed)?)?\d*"
)
_NEGATION = _whole_words("no|not|non")
_UNKNOWN = _whole_words(r"unknown|unspecified|n/?a|nan|none|null|tbd|")

# These words hardly ever mean anything but a stain.
_STAIN = _whole_words(
    r"ihc|immuno(?:stain|histo\w*?)?|h?-?dab|cish|sish|eber|d-?pas|pas(?:-?(?:d|ab|m))?|ab-?pas|gms|grocott"
    r"|masson|trichrom[ae]?|gomori|giemsa|mgg|papanicolaou|mucicarmine?|alcian(?:blue)?|congo(?:red)?"
    r"|(?:picro)?sirius(?:red)?|reticulin|retic|perls|prussian|ziehl|(?:van)?gieson|evg|verhoeff|orcein|movat"
    r"|toluidine|luxol|lfb|warthin|ki[ _-]?67|mib-?1|her-?2(?:neu)?|c-?erb-?b-?2|pd-?l-?1|pgr|pan-?ck"
    r"|(?:pan)?cytokeratin\d*|gfap|ttf-?1|cdx-?2|gata-?3|pax-?[58]|sox-?10|hmb-?45|melan-?a|mlh-?1|msh-?[26]"
    r"|ae1-?ae3|pms-?2|bcl-?[26]|amacr|phh3|foxp3|synaptophysin|chromogranin|vimentin|desmin|calretinin|napsin"
    r"|e-?cadherin|(?:beta|b)-?catenine?"
)
# These may name a stain, but may equally be a person's initials,
# or the number of a patient, a slide or a disc.
_ABBREVIATION = _whole_words(
    r"er|pr|sma|ema|cea|syn|chr|cga|nfp|pap|afb|zn|psr|ish|s-?100|p(?:16|40|53|57|63)|ck(?:5|7|8|14|18|19|20)"
    r"|cd(?:1a|3|4|5|8|10|15|20|21|23|30|31|34|38|44|45|56|68|79a|99|117|138|163)"
)
_NUMBERED = re.compile(r"(?<![^\W_])(p|s|cd|ck)-?\d+(?![^\W_])", re.IGNORECASE)
_UUID_OR_BARCODE = _whole_words(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|tcga-\w\w-\w{4}")
_ID_PREFIX = re.compile(r"(?:patient|pat|pt|subject|case|sample|slide|scan|block|id)[\W_]+$", re.IGNORECASE)
_MARKER_STATUS = re.compile(r"[ _-]?(?:pos|neg|low|high|status|amp|mut|wt|\+)", re.IGNORECASE)
_FILE_SUFFIX = re.compile(r"(?:\.[a-z][a-z0-9]{1,6}){1,2}$", re.IGNORECASE)


def stain_evidence(survey: Survey, native: Sample) -> dict[str, float]:
    """Return a slide's `Evidence` as a dictionary, which is empty if there is no tissue to measure."""
    if not (survey.tissue.any() and native.tissue.any()):
        return {}
    total, green, tilt = _total_green_tilt(survey.pixels(survey.tissue, _MAX_MEASURED_PIXELS), survey)
    dark_enough = total >= np.quantile(total, 0.3)  # The colour of a pale pixel is mostly noise.
    green, tilt = green[dark_enough], tilt[dark_enough]
    dullest, median_green, pinkest = np.quantile(green, [0.05, 0.5, 0.95])
    warmest, warm, median_tilt, bluest = np.quantile(tilt, [0.002, 0.05, 0.5, 0.95])
    overview = {
        "pinkest": pinkest,
        "median_green": median_green,
        "warmest": warmest,
        "median_tilt": median_tilt,
        "bluest": bluest,
        "warm_green": np.median(green[tilt <= warm]),
        "blue_green": np.median(green[tilt >= bluest]),
        "pink_tilt": np.median(tilt[green >= pinkest]),
        "dull_tilt": np.median(tilt[green <= dullest]),
    }

    total, green, tilt = _total_green_tilt(native.colours(_MAX_MEASURED_PIXELS), survey)
    median_total, strength = np.quantile(total, [0.5, 0.9])
    dense, pale = total >= strength, total <= median_total
    dense_green, dense_tilt = np.median(green[dense]), np.median(tilt[dense])
    shift = dense_tilt - np.median(tilt[pale])
    evidence = Evidence(
        **overview, dense_green=dense_green, dense_tilt=dense_tilt, nuclear_shift=shift, strength=strength
    )
    return {name: round(float(value), 4) for name, value in evidence._asdict().items()}


def stain_doubts(
    slide_ids: Sequence[str], evidence: Sequence[Mapping[str, float] | None], stains: Sequence[str | None]
) -> list[str | None]:
    """Return, for each slide, the reason to doubt that it is H&E, or None if there is no doubt.

    Each argument has one item for each slide. `stains` holds the cohort table's `stain` column. Where that
    states a stain, it overrules the slide's name and colours.
    """
    by_table = {s: None if is_he(s) else f"the cohort table says {s}" for s in set(stains) if _is_stated(s)}
    by_name = [stain and f"its name says {stain}" for stain in named_stains(slide_ids)]
    by_colour = [colour_doubt(slide or {}, _load_classifiers()) for slide in evidence]
    return [
        by_table.get(stain, name or colour)
        for stain, name, colour in zip(stains, by_name, by_colour, strict=True)
    ]


def colour_doubt(evidence: Mapping[str, float], classifiers: Sequence[Weights]) -> str | None:
    """Return the reason why a slide's colours do not look like H&E, or None if they do.

    The first classifier whose measures the slide has is used, since a record of format 2 has fewer of them.
    """
    values = {"bias": 1.0, **evidence}
    for weights in classifiers:
        if all(terms.keys() <= values.keys() for terms in weights.values()):
            log_odds, family = max(
                (sum(weight * values[name] for name, weight in terms.items()), family)
                for family, terms in weights.items()
            )
            return FAMILIES[family] if log_odds > 0 else None
    return None


def is_held_for_colour(held: str | None) -> bool:
    """Return whether the reason why a slide is held is its colours, and not its name or anything else."""
    return (held or "").startswith(tuple(IN_DOUBT + doubt for doubt in FAMILIES.values()))


def is_he(text: str | None) -> bool:
    """Return whether `text` names H&E and no other stain, as "H & E (frozen)" and "Hämatoxylin-Eosin" do."""
    letters = unicodedata.normalize("NFKD", text or "")
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    others = (_NEGATION, _STAIN, _ABBREVIATION)
    return bool(_HE.search(plain)) and not any(words.search(plain) for words in others)


def named_stains(slide_ids: Sequence[str]) -> list[str | None]:
    """Return the stain other than H&E in each slide's file name, as it is written there, or None."""
    names = [_UUID_OR_BARCODE.sub("0", slide_id.rpartition("/")[2]) for slide_id in slide_ids]
    # If other files are named p15 or p17, then p16 is a serial number and not the marker.
    numbered = (match for name in names for match in _NUMBERED.finditer(name))
    series = {_series_prefix(match) for match in numbered if not _ABBREVIATION.fullmatch(match[0])}
    return [_named_stain(name, series) for name in names]


def _total_green_tilt(pixels: RGB, survey: Survey) -> tuple[Floats, Floats, Floats]:
    """Return the total optical density of (n, 3) pixels, green's share of it, and their tilt."""
    hue = Hue.of(pixels, survey.white)
    total = np.maximum(hue.total, 1e-3)
    return total, hue.green / total, hue.tilt / total


@cache
def _load_classifiers() -> list[Weights]:
    classifiers: list[Weights] = json.loads((files(__package__) / WEIGHTS_FILE).read_text())
    return classifiers


def _is_stated(text: str | None) -> bool:
    """Return whether a cell of the `stain` column has a value, rather than a placeholder such as "n/a"."""
    return text is not None and not _UNKNOWN.fullmatch(text.strip(" ?-."))


def _named_stain(name: str, series: set[str]) -> str | None:
    found = [*_STAIN.finditer(name), *(m for m in _ABBREVIATION.finditer(name) if _is_marker(m, series))]
    # The slides of `HER2_positive_07` are H&E of patients who have that status.
    stains = [match[0] for match in found if not _MARKER_STATUS.match(name, match.end())]
    return stains[0] if stains and not _HE.search(name) else None


def _is_marker(word: re.Match[str], series: set[str]) -> bool:
    """Return whether an abbreviation in a file name is a stain, rather than initials or a serial number.

    Laboratories write the stain after the case, so `B24-117_ER` names a stain and `ER-0117` does not.
    `series` holds the prefixes that are known to be followed by serial numbers.
    """
    before, after = word.string[: word.start()], _FILE_SUFFIX.sub("", word.string[word.end() :])
    is_last_word = bool(before and not after and not _ID_PREFIX.search(before))
    follows_case = any(map(str.isdigit, before)) or is_last_word
    return follows_case and not (_NUMBERED.fullmatch(word[0]) and _series_prefix(word) in series)


def _series_prefix(word: re.Match[str]) -> str:
    """Return the part of a file name up to the end of a numbered word, in lower case and without digits."""
    return re.sub(r"\d+", "", word.string[: word.end()]).casefold()
