"""Process many items with long-lived actors and Dask graphs, on Ray or inline in this process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from stainops.engine.base import Actors, Engine, Failure, InlineEngine
from stainops.settings import Computing

__all__ = ["Actors", "Engine", "Failure", "open_engine"]


@contextmanager
def open_engine(settings: Computing, *, remote: bool = False, gpus: bool = False) -> Iterator[Engine]:
    """Start an engine. Engines that are opened inside this one share its cluster.

    Args:
        settings: Which engine to use and, for Ray, its cluster, CPUs and timeout. With no address, Ray uses
            the caller's connection, then RAY_ADDRESS, and otherwise starts an embedded cluster.
        remote: Whether tasks mostly wait for remote storage. If so, two of them share each CPU.
        gpus: Whether to ask for GPUs, and give each actor its own whenever the cluster has any.
    """
    if settings.engine == "inline":
        with closing(InlineEngine()) as inline:
            yield inline
        return

    from stainops.engine.cluster import connect

    with connect(settings.address, settings.workers, None if gpus else 0) as cluster:
        # Ray reads its environment on import, so this must come after `connect` has set it.
        from stainops.engine.on_ray import RayEngine

        engine = RayEngine(cluster, settings.workers, settings.task_timeout, remote=remote, gpus=gpus)
        with closing(engine):
            yield engine
