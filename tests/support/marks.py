"""Pen strokes drawn on images."""

import numpy as np
from scipy.special import expit

PENS = {"green": (20, 130, 70), "blue": (25, 50, 170), "black": (20, 20, 25), "red": (205, 25, 35)}


def stroke(shape, share=0.05, row=0.5):
    """How fully each pixel is covered by a wavy, soft-edged stroke from left to right."""
    y, x = np.ogrid[: shape[0], : shape[1]]
    half = share * shape[0] / 2
    away = np.abs(y - shape[0] * (row + 0.1 * np.sin(5 * x / shape[1])))
    return expit((half - away) / (0.06 * half)).astype(np.float32)


def painted(rgb, cover, colour):
    """Pigment that hides the share `cover` of what is under it."""
    return np.rint(rgb + cover[..., None] * (np.float32(colour) - rgb)).astype(np.uint8)


def dyed(rgb, cover, colour):
    """Dye that absorbs light, as a stain does."""
    return np.rint(rgb * (np.float32(colour) / 255) ** cover[..., None]).astype(np.uint8)
