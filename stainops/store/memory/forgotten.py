"""DEST/forgotten.json: what keeps forgotten slides and patients out of later runs, without naming them.

While `stainops forget` is at work, the file also holds its `Deletion`, so that any later command can finish
it.
"""

import secrets
from collections.abc import Iterable
from typing import Self

from pydantic import ValidationError

from stainops.archive.cohort.cells import canonical_spelling
from stainops.archive.identity import Content
from stainops.archive.sources import SlideSource
from stainops.digests import digest
from stainops.errors import SetupError, StorageError
from stainops.models import Frozen
from stainops.storage import Location
from stainops.store.records import Result

FORGOTTEN_FILE = "forgotten.json"  # It is outside the ledger, because the ledger may be lost and rebuilt.


class Deletion(Frozen):
    """All that is needed to remove some slides and patients, even once their records are gone."""

    slides: list[Result]
    """Every version of each slide: its output, a failure, an unfinished attempt."""
    patients: frozenset[str]
    """The `patient_digest` of each patient who goes, under every ID that they have had."""
    patient_ids: frozenset[str]
    """The IDs of those patients, where they are known."""

    @property
    def source_keys(self) -> set[str]:
        return {key for slide in self.slides for key in (slide.source_key, *slide.rescanned)}

    @property
    def names(self) -> set[str]:
        """Every ID that the slides have had."""
        return {name for slide in self.slides for name in (slide.slide_id, slide.path, *slide.former_ids)}


class Forgotten(Frozen):
    """The content of forgotten.json."""

    salt: str = ""
    digests: frozenset[str] = frozenset()
    """Salted digests of patients, and of slides' sizes, contents and files."""
    fingerprints: tuple[str, ...] = ()
    """The fingerprints of the slides' tissue, by which a recompressed copy or a rescan is recognised."""
    unfinished: Deletion | None = None

    @classmethod
    def read(cls, root: Location) -> Self:
        try:
            return cls.model_validate_json((root / FORGOTTEN_FILE).read_if_present() or b"{}")
        except ValidationError:
            raise SetupError(
                f"{root / FORGOTTEN_FILE} is damaged; restore it, "
                "or delete it and run `stainops forget` again"
            ) from None

    def write(self, root: Location) -> None:
        (root / FORGOTTEN_FILE).write(self.model_dump_json(exclude_defaults=True).encode())

    def adding(self, slides: Iterable[Result], patients: Iterable[str] = ()) -> Self:
        """Return a copy that also keeps out these slides and patients."""
        salted, fingerprints = self.replace(salt=self.salt or secrets.token_hex(16)), list(self.fingerprints)
        values = [("patient", canonical_spelling(patient)) for patient in patients]
        for slide in slides:
            values.append(("file", f"{slide.source} {slide.source_version}"))
            values += [("size", str(slide.source_size)), _content_value(slide)] if slide.source_digest else []
            fingerprints += [slide.glass] if slide.glass else []
        return salted.replace(
            digests=self.digests | {salted._digest(*value) for value in values},
            fingerprints=tuple(dict.fromkeys(fingerprints)),
        )

    def covers(self, slide: SlideSource) -> bool:
        """Return whether a file is that of a forgotten slide, in its old place or under any other name."""
        if not self.digests:
            return False
        # Format 2 kept no fingerprints, so its digests of URLs still bar whatever comes under those names.
        if self._has("file", f"{slide.url} {slide.version}") or self._has("source", slide.url):
            return True
        try:
            return self._has("size", str(slide.size)) and self._has(*_content_value(slide.content()))
        except StorageError:  # The estimate stage will fail on this slide for the same reason.
            return False

    def has_patient(self, patient: str | None) -> bool:
        return bool(self.digests and patient and self._has("patient", canonical_spelling(patient)))

    def _has(self, kind: str, value: str) -> bool:
        return self._digest(kind, value) in self.digests

    def _digest(self, kind: str, value: str) -> str:
        return digest(f"{self.salt}/{kind}/{value}", "sha256")[:32]


def _content_value(content: Content) -> tuple[str, str]:
    return "content", f"{content.source_size}-{content.source_digest}"
