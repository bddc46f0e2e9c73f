"""Synthetic H&E slides whose stain vectors and concentrations are known, for the demo and the tests."""

from stainops.synthetic.anatomy import tissue
from stainops.synthetic.slides import CENTRES, Staining, render, write_cohort, write_slide

__all__ = ["CENTRES", "Staining", "render", "tissue", "write_cohort", "write_slide"]
