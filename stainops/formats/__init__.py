"""Readers that turn slide files into pixels, with their size limits and resampling."""
