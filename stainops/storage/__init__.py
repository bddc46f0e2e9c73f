"""Bytes at a path or URL: credentials, retries, merged range reads and atomic writes."""

from stainops.storage.atomic import PARTIAL_SUFFIX
from stainops.storage.batching import concurrently
from stainops.storage.location import Entry, Location
from stainops.storage.staging import staged

__all__ = ["PARTIAL_SUFFIX", "Entry", "Location", "concurrently", "staged"]
