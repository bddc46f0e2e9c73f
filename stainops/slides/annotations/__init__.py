"""What people have drawn on slides: polygons and label masks for tiles, and outlines that edit masks."""

from stainops.slides.annotations.outlines import Outlines, fill_area, trace_mask

__all__ = ["Outlines", "fill_area", "trace_mask"]
