"""Synthetic H&E slides whose stain vectors and concentrations are known, for the demo and the tests."""

from stainops.synthetic.anatomy import tissue
from stainops.synthetic.files import write_cohort, write_slide
from stainops.synthetic.staining import CENTRES, Staining, render

__all__ = ["CENTRES", "Staining", "render", "tissue", "write_cohort", "write_slide"]
