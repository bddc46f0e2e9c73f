"""Which slide this is: its name, where it lies, and what it holds."""

from typing import Any

from pydantic import model_validator

from stainops.archive.content import Content
from stainops.storage import Location


class Identity(Content):
    slide_id: str
    """The path under SOURCE."""
    key: str
    """Follows the slide through renames and moves, and changes when its pixels do."""
    former_ids: tuple[str, ...] = ()
    source: str
    source_endpoint: str | None = None
    source_version: str
    """Size and ETag or modification time: while it stands, the content is not looked at."""
    source_placement: str | None = None
    """A digest of its files' names and, on a disk, of their ctimes. It must stand too."""

    @model_validator(mode="before")
    @classmethod
    def _key_of_format_1(cls, fields: Any) -> Any:
        return {"key": fields.get("slide_id")} | fields if isinstance(fields, dict) else fields

    def is_on(self, endpoint: str | None) -> bool:
        """Format 1 did not record the endpoint, so its slides may be on any."""
        return self.source_endpoint == endpoint or not (self.source_endpoint or self.is_thorough)

    def is_from(self, source: Location, moved_from: str | None) -> bool:
        """Whether it came from this SOURCE, or from where that used to be."""
        roots = [moved_from, source.url if self.is_on(source.endpoint) else None]
        return f"{self.source}/".startswith(tuple(f"{root.rstrip('/')}/" for root in roots if root))
