"""The analysis of one slide: opening, masking, quality checks, sampling, fitting and fingerprinting."""
