"""Stains as people write them, in a table and in the names of files."""

import re
import unicodedata
from collections.abc import Sequence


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
