"""Bytes at a path or URL: credentials, retries, merged range reads and atomic writes."""

from stainops.storage.location import Entry, Location, concurrently

__all__ = ["Entry", "Location", "concurrently"]
