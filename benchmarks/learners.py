"""Two ways to tell two classes of patches apart: frozen features for a probe, and a small CNN.

Images are (n, c, y, x): uint8 RGB, or two concentrations.
"""

import itertools
from functools import cache

import numpy as np
import torch
from torch import nn

from stainops.features.encoders.finding import find_encoder
from stainops.features.encoders.networks import Network
from stainops.report import probes

STEPS, BATCH, SIDE = 200, 32, 64


@cache
def dinov2() -> Network:
    return Network(find_encoder("facebook/dinov2-small").pin(None))


def frozen_features(images: np.ndarray) -> np.ndarray:
    """Return DINOv2-small's features. It needs RGB, so a concentration is shown as the light that passes."""
    if images.dtype != np.uint8:
        haematoxylin, eosin = images.clip(0).swapaxes(0, 1)
        densities = np.stack([haematoxylin, eosin, (haematoxylin + eosin) / 2], axis=1)
        images = np.rint(255 * 10**-densities).astype(np.uint8)
    return np.concatenate([dinov2()(batch).features for batch in np.array_split(images, len(images) // 32)])


def small_cnn(images: np.ndarray, labels: np.ndarray) -> probes.Learner:
    """Return a learner that trains a new network at each call, on the images' middles at half the size."""
    margin, seeds = (images.shape[-1] - SIDE) // 2, itertools.count()
    middles = torch.tensor(images[..., margin : margin + SIDE, margin : margin + SIDE], dtype=torch.float32)
    pixels = nn.functional.avg_pool2d(middles, 2)

    def learn(training: np.ndarray, tested: np.ndarray) -> np.ndarray:
        sd, mean = torch.std_mean(pixels[training], dim=(0, 2, 3), keepdim=True)
        model = train((pixels[training] - mean) / sd, labels[training], next(seeds))
        with torch.no_grad():
            return model.eval()((pixels[tested] - mean) / sd).softmax(1).numpy()

    return learn


def train(images: torch.Tensor, labels: np.ndarray, seed: int) -> nn.Module:
    """Train a network of 14,000 weights on balanced batches that are turned and flipped."""
    torch.manual_seed(seed)
    rng, model = np.random.default_rng(seed), network(images.shape[1])
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    odds = 1 / np.bincount(labels)[labels]
    for step, picks in enumerate(rng.choice(len(labels), (STEPS, BATCH), p=odds / odds.sum())):
        batch = images[picks].rot90(step, (2, 3))
        batch = (batch.flip(3) if step & 4 else batch).contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), torch.tensor(labels[picks])).backward()
        optimizer.step()
        schedule.step()
    return model


def network(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((channels, 12, 1), (12, 24, 2), (24, 48, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 2))
