"""Set aside files that are known to be damaged, so that they no longer fail every run.

A failed file is set aside by the review decision `exclude`. Runs pass over it until it changes. An exclusion
that was made with --set-aside is about the file alone, so it is then withdrawn. Any other exclusion may be
about the tissue or the patient, and stands.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from stainops.archive.sources import SlideSource
from stainops.errors import SetupError
from stainops.pipeline.backlog import match_globs
from stainops.store.index import Index
from stainops.store.memory.statements import Statements
from stainops.store.records import Result

_NOTE = "set aside until its file is replaced"


def set_failures_aside(index: Index, globs: Sequence[str]) -> list[str]:
    """Exclude the failed files whose IDs or names match, and return their IDs.

    If such a file has replaced a good one, the earlier output stays usable.
    """
    for glob in globs:
        if not match_globs(index.failures, [glob]):
            raise SetupError(f"--set-aside {glob!r} fits no slide that has failed; see `stainops status`")
    slide_ids, statements = sorted(match_globs(index.failures, globs)), index.statements.draft()
    recorded, today = {row.source_key for row in index.rows.values()}, datetime.now(UTC).date().isoformat()
    for failure in map(index.failures.__getitem__, slide_ids):
        if failure.source_key in recorded:
            raise SetupError(
                f"an earlier run read the same file of {failure.slide_id}, so it is not set aside; "
                f"mend the cause, and run again: {failure.reason}"
            )
        if (said := statements.about(failure)).decision != "exclude":
            statements.slides[failure.source_key] = said.replace(
                decision="exclude", note=_NOTE, decided=today
            )
        statements.awaited.setdefault(failure.source_key, Result.part_of(failure))
    index.remember(statements)
    return slide_ids


def unchanged_failures(
    index: Index, listed: Mapping[str, SlideSource], redo: Sequence[str], statements: Statements
) -> dict[str, str]:
    """Map the ID of each listed file that stays set aside to the ID of its failure.

    For a file that has changed or matches `redo`, what --set-aside put in `statements` is withdrawn.
    """
    if not (by_url := {failure.source: failure for failure in index.set_aside.values()}):
        return {}
    unchanged, to_redo = {}, match_globs(listed, redo)
    for slide in listed.values():
        if not (failure := by_url.get(slide.url)):
            continue
        if slide.version == failure.source_version and slide.id not in to_redo:
            unchanged[slide.id] = failure.slide_id
        elif (said := statements.about(failure)).note == _NOTE:
            statements.slides[failure.source_key] = said.replace(decision=None, note=None, decided=None)
    return unchanged
