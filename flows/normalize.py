"""An alias of the flow, which deployments made from a checkout may give as their entrypoint."""

from stainops.flows.normalize import normalize_archive

__all__ = ["normalize_archive"]
