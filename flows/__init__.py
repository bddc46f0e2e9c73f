"""Prefect flows over the stages of `stainops.pipeline`. They hold no logic of their own."""
