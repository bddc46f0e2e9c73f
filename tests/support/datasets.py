"""Datasets for tests that are not about the cluster."""

from stainops.pipeline.run import run
from stainops.store.dataset import Dataset


def run_here(source, dest, **settings):
    """A whole run on the inline engine, whose summary is returned."""
    return run(str(source), str(dest), engine="inline", **settings)


def build_dataset(source, dest, **settings):
    run_here(source, dest, **settings)
    return Dataset.open(dest)
