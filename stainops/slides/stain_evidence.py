"""A few numbers about a slide's colours, from which H&E is told from other stains."""

from stainops.slides.hue import Hue
from stainops.stains.sample import Sample


def stain_evidence(sample: Sample) -> dict[str, float]:
    hue = Hue.of(sample.densities(50_000))
    total = max(float(hue.total.sum()), 1e-6)
    return {"green": float(hue.green.sum()) / total, "tilt": float(hue.tilt.sum()) / total}
