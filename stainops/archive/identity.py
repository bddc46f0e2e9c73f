"""Which slide this is: its name, where it lies, and what it holds."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from stainops.storage import Entry

_SAMPLES, _SAMPLE_BYTES = 8, 4096


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace(self, *parts: "Frozen", **fields: Any) -> Self:
        """A copy that takes the fields of `parts`, and then `fields`."""
        return self.model_copy(update={name: value for part in parts for name, value in part} | fields)

    @classmethod
    def part_of(cls, whole: "Frozen") -> Self:
        """These fields alone, of a model that has more."""
        return cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields})


class Identity(Frozen):
    slide_id: str
    """The path under SOURCE."""
    key: str
    """Follows the slide through renames and moves, and changes when its pixels do."""
    former_ids: tuple[str, ...] = ()
    source: str
    source_endpoint: str | None = None
    source_version: str
    """Size and ETag or modification time: while it stands, the content is not looked at."""
    source_size: int = 0
    source_digest: str = ""
    """Of a few samples of the content."""
    source_tiles: str | None = None
    """A digest of the offsets and lengths of all tiles."""
    source_checksum: str | None = None
    """Of every byte, as "kind:value"."""

    @model_validator(mode="before")
    @classmethod
    def _key_of_format_1(cls, fields: Any) -> Any:
        return {"key": fields.get("slide_id")} | fields if isinstance(fields, dict) else fields


def sampled_digest(files: Sequence[Entry]) -> str:
    file = max(files, key=lambda file: file.size)
    starts = (file.size * i // _SAMPLES for i in range(_SAMPLES))
    samples = file.location.read_ranges([(start, min(start + _SAMPLE_BYTES, file.size)) for start in starts])
    return hashlib.sha256(b"".join(samples)).hexdigest()[:32]
