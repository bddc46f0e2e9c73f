"""Each slide's centre, patient, label and scale, from its name and from the cohort table."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stainops.archive.cohort import CohortTable, Row
from stainops.archive.matching import Fit, match_names
from stainops.errors import SetupError, some

UNKNOWN_CENTRE = "unknown"

_FOLDER = re.compile(r"^(?P<centre>[^/]+)/")
# The last barcode in a path counts, so that a file's name wins over its folders'.
_TCGA = re.compile(r"^.*(?<![a-z0-9])(?P<patient>TCGA-(?P<centre>[a-z0-9]{2})-[a-z0-9]{4})(?![a-z0-9])", re.I)
_CAMELYON17 = re.compile(r"(?:^|/)(patient_\d{3})_node_\d[^/]*$", re.I)
_FACTS = ("centre", "patient", "label", "mpp")
_NOTICES_OF_A_KIND = 20


Facts = dict[str, Any]
"""Some of a slide's centre, patient, label and mpp."""


def from_names(slide_ids: Iterable[str], centre_from: str) -> dict[str, Facts]:
    """Every slide's centre and patient, by "folder", "tcga" or a regex with a `centre` group."""
    rule = {"folder": _FOLDER, "tcga": _TCGA}.get(centre_from.lower()) or _compiled(centre_from, "centre")
    return {slide_id: _from_name(slide_id, rule) for slide_id in slide_ids}


def from_table(
    table: CohortTable, slide_ids: Iterable[str], departed: Iterable[str] = ()
) -> tuple[dict[str, Facts], list[str]]:
    """What the table says of the slides that it names, and notices about what in it could not be used.

    An empty cell is None, and a column with no value at all is left out. Slides that have `departed` from
    the archive get only the rows that fit them better than any other slide.
    """
    rows_of, notices = _assign(table.rows, slide_ids, departed)
    empty = dict.fromkeys(fact for fact in _FACTS if any(getattr(row, fact) for row in table.rows))
    facts = {slide_id: empty | _agreed(rows, slide_id) for slide_id, rows in rows_of.items()}
    notices += _shortened(list(_look_alikes(table.rows)), "pairs of values look alike")
    if not table.rows:
        notices.append("the cohort table has no rows beneath its header")
    if table.missing_columns and table.ignored_columns:
        notices.append(
            f"the cohort table has no {' or '.join(table.missing_columns)} column; "
            f"rename one if it is among those ignored: {some(table.ignored_columns, 10)}"
        )
    return facts, notices


def patient_from(pattern: str, slide_id: str) -> str | None:
    """What the `patient` group of a regex finds in a slide's ID."""
    match = _compiled(pattern, "patient").search(slide_id)
    return (match["patient"] or None) if match else None


def _compiled(pattern: str, group: str) -> re.Pattern[str]:
    keywords = "folder, tcga, or " if group == "centre" else ""
    advice = f"give {keywords}a regex such as '^(?P<{group}>[^_]+)_'"
    try:
        rule = re.compile(pattern.replace("(?P<center>", "(?P<centre>"))
    except re.error as error:
        raise SetupError(f"the {group} rule {pattern!r} is not a valid regex ({error}); {advice}") from None
    if group not in rule.groupindex:
        raise SetupError(f"the {group} rule {pattern!r} has no group named {group}; {advice}")
    return rule


def _from_name(slide_id: str, rule: re.Pattern[str]) -> Facts:
    groups = match.groupdict() if (match := rule.search(slide_id)) else {}
    if rule is _TCGA:
        groups = {name: value.upper() for name, value in groups.items()}
    return {
        "centre": groups.get("centre") or UNKNOWN_CENTRE,
        "patient": groups.get("patient") or _public_patient(slide_id),
    }


def _public_patient(slide_id: str) -> str | None:
    if match := _TCGA.search(slide_id):
        return match["patient"].upper()
    return match[1].lower() if (match := _CAMELYON17.search(slide_id)) else None


def _assign(
    rows: Sequence[Row], slide_ids: Iterable[str], departed: Iterable[str]
) -> tuple[dict[str, list[Row]], list[str]]:
    """The rows of each slide, and a notice for each row that went to none."""
    names = {row.slide for row in rows if row.slide}
    matches = match_names(names, slide_ids)
    for name, other in match_names(names, departed).items():
        if name not in matches or other.fit < matches[name].fit:
            matches[name] = other
    sure: dict[str, list[Row]] = defaultdict(list)
    likely: dict[str, list[Row]] = defaultdict(list)
    unmatched, ambiguous = [], []
    for row in rows:
        if not row.slide:
            unmatched.append(f"line {row.line} of the cohort table names no slide")
        elif not (match := matches.get(row.slide)):
            unmatched.append(f"{_cite(row)} matches no slide")
        elif len(match.slide_ids) > 1:
            ambiguous.append(
                f"{_cite(row)} matches {len(match.slide_ids)} slides ({some(match.slide_ids, 3)}) "
                "and is applied to none; write its whole path under SOURCE"
            )
        else:
            (sure if match.fit <= Fit.SHORTENED else likely)[match.slide_ids[0]].append(row)
    # Where "7" stands beside "007", or "b/x.svs" beside "a/x.svs", the table tells two slides apart.
    for slide_id, claims in likely.items():
        if slide_id in sure or len({row.slide for row in claims}) > 1:
            unmatched += [
                f"{_cite(row)} matches no slide: another row may be that of {slide_id!r}" for row in claims
            ]
        else:
            sure[slide_id] = claims
    return sure, _shortened(unmatched, "rows match no slide") + _shortened(
        ambiguous, "rows match several slides"
    )


def _agreed(rows: Sequence[Row], slide_id: str) -> Facts:
    givers: dict[str, Row] = {}
    for row in rows:
        for fact in _FACTS:
            if (value := getattr(row, fact)) is None:
                continue
            first = givers.setdefault(fact, row)
            if getattr(first, fact) != value:
                raise SetupError(
                    f"lines {first.line} and {row.line} of the cohort table give {slide_id!r} the {fact} "
                    f"{getattr(first, fact)!r} and {value!r}; remove one, or name each slide with its folder"
                )
    return {fact: getattr(row, fact) for fact, row in givers.items()}


def _look_alikes(rows: Sequence[Row]) -> Iterator[str]:
    """Values that differ only as typing and spreadsheets make them differ."""
    for column in ("centre", "patient", "label"):
        first_like: dict[str, str] = {}
        for value in dict.fromkeys(filter(None, (getattr(row, column) for row in rows))):
            first = first_like.setdefault(gist(value), value)
            if first != value:
                yield (
                    f"the cohort table's {first!r} and {value!r} count as two {column}s; "
                    "if they are one, spell them alike"
                )


def gist(value: str) -> str:
    """What values have in common that differ only as typing and spreadsheets make them differ."""
    return re.sub(r"^0+|[\s'\u2019]|\.$", "", unicodedata.normalize("NFKC", value).casefold())


def _cite(row: Row) -> str:
    return f"line {row.line} of the cohort table: {row.slide!r}"


def _shortened(notices: list[str], kind: str) -> list[str]:
    rest = len(notices) - _NOTICES_OF_A_KIND
    return (
        notices
        if rest <= 1
        else [*notices[:_NOTICES_OF_A_KIND], f"in the cohort table, {rest:,} more {kind}"]
    )
