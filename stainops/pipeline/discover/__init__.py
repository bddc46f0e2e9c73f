"""Stage 1: list the archive, work out which slide each file is, and decide what each slide needs."""
