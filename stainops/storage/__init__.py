"""Read and write files at a path or URL, with retries, merged range reads and atomic writes.

Other packages use `Location`. It passes each request to the backend for its protocol: `local`, `s3`, or
`remote` for any other store that fsspec supports.
"""

from stainops.storage.backend import concurrently
from stainops.storage.local import is_partial
from stainops.storage.location import (
    Entry,
    Location,
    local_staging_path,
    move_file,
    move_tree,
    remove_partial_files,
)

__all__ = [
    "Entry",
    "Location",
    "concurrently",
    "is_partial",
    "local_staging_path",
    "move_file",
    "move_tree",
    "remove_partial_files",
]
