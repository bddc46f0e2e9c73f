"""The archive: listing its slides, recognising them again, and reading their cohort tables."""
