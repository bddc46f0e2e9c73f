"""Stain science: arrays in, arrays out, and no I/O."""
