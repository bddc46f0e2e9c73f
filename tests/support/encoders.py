"""The text of a module of small encoders, as a user would write one."""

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
