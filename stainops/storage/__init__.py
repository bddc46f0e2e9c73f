"""Bytes at a path or URL: credentials, retries, merged range reads and atomic writes."""

from stainops.storage.backend import concurrently
from stainops.storage.local import PARTIAL_SUFFIX
from stainops.storage.location import Entry, Location, move_file, move_tree, written_locally

__all__ = ["PARTIAL_SUFFIX", "Entry", "Location", "concurrently", "move_file", "move_tree", "written_locally"]
