"""Files to pixels: the readers, their limits, and resampling."""
