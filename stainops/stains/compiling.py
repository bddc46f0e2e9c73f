"""Numba, as every inner loop uses it."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `njit`. It keeps the compiled code on disk, if there is anywhere to write it."""

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # a read-only install, and no home folder
            return njit(nogil=True, **options)(function)

    return compiled
