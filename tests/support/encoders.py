"""A module of small encoders as a user would write one, and the means to test against timm and a recipe."""

import os
import sys

import numpy as np
import pytest


def import_timm():
    """Import timm, from the folder STAINOPS_TEST_TIMM if that is set, or skip the test."""
    torch = pytest.importorskip("torch")
    if (packages := os.environ.get("STAINOPS_TEST_TIMM")) and "timm" not in sys.modules:
        # timm imports torchvision, but calls none of its compiled operators. Those load only beside the
        # torch that they were built for, and without them torchvision imports only if these two are declared.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float overlap) -> Tensor")
        sys.path.append(packages)
    return pytest.importorskip("timm")


def least_cosine(first, second):
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return ((first * second).sum(1) / lengths).min()


def require_equal(features, expected):
    """Also without what all tiles have in common, which alone would give a high cosine."""
    expected = np.asarray(expected)
    assert least_cosine(features, expected) > 0.999
    assert least_cosine(features - features.mean(0), expected - expected.mean(0)) > 0.999


def blotches(size, count=4):
    """(count, 3, size, size) tiles that differ in colour and in pattern."""
    from PIL import Image

    rng = np.random.default_rng(0)
    cells = (rng.uniform(0, 128, (9 + n, 9 + n, 3)) + rng.uniform(0, 127, 3) for n in range(count))
    images = [Image.fromarray(colours.astype(np.uint8)).resize((size, size)) for colours in cells]
    return np.stack(images).transpose(0, 3, 1, 2)


ENCODERS = '''
import os
import time
from pathlib import Path

import torch
from torch import nn


def tiny():
    """With a dropout, so that it must be put in evaluation mode, and with weights that are not seeded."""
    return nn.Sequential(nn.Conv2d(3, 12, 9, 4), nn.Dropout(), nn.ReLU(), nn.AdaptiveAvgPool2d(1))


def means():
    return lambda images: images.mean((2, 3))


def unpooled():
    return nn.Identity()


def undefined():
    return lambda images: images.mean((2, 3)) / 0


def nothing():
    pass


def whereabouts():
    """Its process, and the GPU that Ray gave it."""

    def encode(images):
        time.sleep(0.2)
        gpu = int(os.environ["CUDA_VISIBLE_DEVICES"])
        return torch.tensor([[os.getpid(), gpu]]).expand(len(images), 2)

    return encode


def stalling():
    """As `means`, but it stands still from the batch on whose number the file "stall" gives."""
    batches = []

    def encode(images):
        batches.append(len(images))
        while Path("stall").exists() and len(batches) >= int(Path("stall").read_text()):
            Path("stalled").touch()
            time.sleep(0.1)
        return images.mean((2, 3))

    return encode
'''
