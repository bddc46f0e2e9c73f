"""The hashes of forgotten slides and patients, which keep them out of later runs without naming them."""

import secrets
from collections.abc import Iterable
from typing import Self

from pydantic import ValidationError

from stainops.archive.cohort.naming_rules import canonical_spelling
from stainops.archive.identity import Content, Identity
from stainops.archive.sources import SlideSource
from stainops.digests import digest
from stainops.errors import SetupError, StorageError
from stainops.models import Frozen
from stainops.storage import Location

_FILE = "forgotten.json"  # It is outside the ledger, because the ledger may be lost and rebuilt.


class Forgotten(Frozen):
    """The content of forgotten.json: salted digests of patients and of slides' URLs, sizes and contents."""

    salt: str = ""
    digests: frozenset[str] = frozenset()

    @classmethod
    def read(cls, root: Location) -> Self:
        try:
            return cls.model_validate_json((root / _FILE).read_if_present() or b"{}")
        except ValidationError:
            raise SetupError(
                f"{root / _FILE} is damaged; restore it, or delete it and run `stainops forget` again"
            ) from None

    def add(self, root: Location, slides: Iterable[Identity], patients: Iterable[str]) -> None:
        """Write forgotten.json with these slides and patients added. This object does not change."""
        salted = self.replace(salt=self.salt or secrets.token_hex(16))
        values = [("patient", canonical_spelling(patient)) for patient in patients]
        for slide in slides:
            values += [("source", slide.source), ("size", str(slide.source_size)), _content_value(slide)]
        digests = self.digests | {salted._digest(*value) for value in values}
        (root / _FILE).write(salted.replace(digests=digests).model_dump_json().encode())

    def covers(self, slide: SlideSource, patient: str | None) -> bool:
        """Return whether a slide was forgotten: by patient, by URL, or by content under any name."""
        if not self.digests:
            return False
        if self.has_patient(patient) or self._has("source", slide.url):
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
