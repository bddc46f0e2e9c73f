"""For libraries that write only to a path: a file that appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stainops.errors import StorageError
from stainops.storage import atomic
from stainops.storage.location import Location


@contextmanager
def staged(target: Location) -> Iterator[Path]:
    """A path to write to. If the block ends well, what is there becomes `target`."""
    folder = Path(target.path).parent if target.is_local else Path(tempfile.gettempdir())
    try:
        if target.is_local:
            with atomic.appearing(Path(target.path)) as partial:
                yield partial
                atomic.sync(partial)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                yield (partial := Path(scratch, f"file{atomic.PARTIAL_SUFFIX}"))
                with partial.open("rb") as file:
                    target.write_stream(iter(lambda: file.read(4 << 20), b""))
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error} in {folder}") from None
