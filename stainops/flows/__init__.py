"""Prefect flows over the stages of `stainops.pipeline`, and the service that schedules them."""

from typing import Any

__all__ = ["normalize_archive"]


def __getattr__(name: str) -> Any:
    """Import the flow on first use, so that `stainops serve` can set Prefect's environment beforehand."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stainops.flows.normalize import normalize_archive

    return normalize_archive
