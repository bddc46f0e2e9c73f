"""Prefect flows over the stages of `stainops.pipeline`, and the service that schedules them."""

from typing import Any

__all__ = ["normalize_archive"]


def __getattr__(name: str) -> Any:
    """Prefect reads its environment on import, and `stainops serve` must set that first."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stainops.flows.normalize import normalize_archive

    return normalize_archive
