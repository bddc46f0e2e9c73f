"""Numba, as every inner loop uses it."""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from numba import njit


def compiler(sources: Iterable[Path] = (), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `njit`. It keeps the compiled code on disk, if there is anywhere to write it.

    Numba watches only a function's own file. Other `sources` that it is made from go into its cache's name.
    """
    version = zlib.crc32(b"".join(path.read_bytes() for path in sorted(sources)))

    def compiled(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{version:x}"
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # a read-only install, and no home folder
            return njit(nogil=True, **options)(function)

    return compiled
