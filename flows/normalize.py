"""The entrypoint that deployments made from a checkout may name."""

from stainops.flows.normalize import normalize_archive

__all__ = ["normalize_archive"]
