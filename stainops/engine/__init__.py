"""Runs functions in warm actors, and Dask graphs, over many items: on Ray, or inline in this process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

from stainops.engine.base import Engine, Failure

__all__ = ["Engine", "Failure", "open_engine"]


@contextmanager
def open_engine(
    kind: Literal["ray", "inline"],
    *,
    address: str | None = None,
    workers: int | None = None,
    timeout: float = 600,
    remote: bool = False,
    gpus: bool = False,
) -> Iterator[Engine]:
    """Start an engine. The options are Ray's: inline does one thing at a time, for as long as it takes.

    Args:
        address: A cluster to join. Default: the caller's connection, RAY_ADDRESS, or else an embedded one.
        workers: The most CPUs to use.
        timeout: Seconds before a silent worker counts as hung.
        remote: Tasks wait for the network, so two share a CPU.
        gpus: Give each actor a GPU of its own, if the cluster has any.
    """
    if kind == "inline":
        from stainops.engine.inline import InlineEngine

        with closing(InlineEngine()) as inline:
            yield inline
        return

    from stainops.engine.cluster import connect

    with connect(address, workers, None if gpus else 0) as cluster:
        from stainops.engine.on_ray import RayEngine  # only now: Ray reads its environment on import

        with closing(RayEngine(cluster, workers, timeout, remote=remote, gpus=gpus)) as engine:
            yield engine
