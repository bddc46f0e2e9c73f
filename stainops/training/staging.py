"""Write a file that is too large for memory, so that it appears whole or not at all."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stainops.errors import StorageError
from stainops.storage import Location
from stainops.storage.local import PARTIAL_SUFFIX
from stainops.storage.retrying import request


@contextmanager
def staged(target: Location) -> Iterator[Path]:
    """A path to write to. If the block ends well, what is there becomes `target`."""
    folder = Path(target.path).parent if target.is_local else Path(tempfile.gettempdir())
    partial = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if target.is_local:
                partial.replace(target.path)
            else:
                request("write", target.url, lambda: target.fs.put_file(str(partial), target.url))
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error} in {folder}") from None
