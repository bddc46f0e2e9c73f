"""Three ways to tell two classes of patches apart: frozen features, hand-made features and a small CNN.

Images are (n, c, y, x): uint8 RGB, or two concentrations. A learner gets (copies, n, ...) to train on, of
which the first copy is not jittered, and gives the (m, 2) probabilities of the patches that it is tested on.
"""

import numpy as np
import torch
from scipy import ndimage
from skimage.color import rgb2hed
from skimage.feature import local_binary_pattern
from skimage.morphology import disk, reconstruction
from sklearn.ensemble import RandomForestClassifier
from torch import nn

from stainops.features.encoders.finding import find_encoder
from stainops.features.encoders.networks import Network
from stainops.report import probes

RADII = (1, 2, 4, 8)
SEEDS, STEPS, BATCH = 3, 250, 48


def middle(images: np.ndarray, side: int = 64) -> np.ndarray:
    margin = (images.shape[-1] - side) // 2
    return images[..., margin : margin + side, margin : margin + side]


def frozen_features(images: np.ndarray) -> np.ndarray:
    """DINOv2-small's. It wants RGB, so each concentration is shown as the light that it lets through."""
    if images.dtype != np.uint8:
        haematoxylin, eosin = images.clip(0).swapaxes(0, 1)
        densities = np.stack([haematoxylin, eosin, (haematoxylin + eosin) / 2], axis=1)
        images = np.rint(255 * 10**-densities).astype(np.uint8)
    network = Network(find_encoder("facebook/dinov2-small").pin(None), "float32")
    return np.concatenate([network(batch).features for batch in np.array_split(images, len(images) // 32)])


def linear_probe(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """The audit's."""
    features = probes.standardise(np.concatenate([*train, test]))
    targets = np.r_[np.tile(labels, len(train)), np.zeros(len(test), int)]
    return probes.logistic_regression(features, targets, np.arange(len(targets)) >= len(targets) - len(test))


def handmade_features(images: np.ndarray) -> np.ndarray:
    """After the SG paper: geodesic granulometries of both stains, and the LBP variance of haematoxylin.

    RGB is split into the two by Ruifrok's fixed vectors, as by someone who has no profile of the slide.
    """
    stains = middle(images)
    if images.dtype == np.uint8:
        stains = rgb2hed(stains, channel_axis=1)[:, :2]
    return np.array([[*granulometry(h), *granulometry(e), *lbp_variance(h)] for h, e in stains])


def granulometry(plane: np.ndarray) -> np.ndarray:
    """The share of a stain that each opening by reconstruction takes away, and each closing adds."""
    opened = [reconstruction(ndimage.grey_erosion(plane, footprint=disk(r)), plane) for r in RADII]
    closed = [
        reconstruction(ndimage.grey_dilation(plane, footprint=disk(r)), plane, "erosion") for r in RADII
    ]
    return np.diff(np.sum([*opened[::-1], plane, *closed], axis=(1, 2))) / (np.abs(plane).sum() + 1e-6)


def lbp_variance(plane: np.ndarray) -> np.ndarray:
    """The local variance that falls to each rotation-invariant uniform pattern of eight neighbours."""
    levels = np.rint(1e4 * plane).astype(np.int32)
    pattern, variance = (local_binary_pattern(levels, 8, 1, kind)[1:-1, 1:-1] for kind in ("uniform", "var"))
    totals = np.bincount(pattern.astype(int).ravel(), np.nan_to_num(variance).ravel(), minlength=10)
    return totals / (totals.sum() + 1e-6)


def forest(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    model = RandomForestClassifier(200, min_samples_leaf=3, random_state=0)
    return model.fit(np.concatenate(train), np.tile(labels, len(train))).predict_proba(test)


def shrunk(images: np.ndarray) -> np.ndarray:
    """The middle, at half the size."""
    return nn.functional.avg_pool2d(torch.tensor(middle(images), dtype=torch.float32), 2).numpy()


def cnn(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """The mean of a few networks of 14,000 weights, each on balanced batches that are turned and flipped."""
    mean, sd = (moment(train[0], axis=(0, 2, 3), keepdims=True) for moment in (np.mean, np.std))
    known, unknown = (torch.tensor((images - mean) / sd) for images in (train, test))
    odds = 1 / np.bincount(labels)[labels]
    scores = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        rng, model = np.random.default_rng(seed), network(test.shape[1])
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
        for step, picks in enumerate(rng.choice(len(labels), (STEPS, BATCH), p=odds / odds.sum())):
            batch = known[rng.integers(len(known), size=BATCH), picks].rot90(step, (2, 3))
            optimizer.zero_grad()
            logits = model(batch.flip(3) if step & 4 else batch)
            nn.functional.cross_entropy(logits, torch.tensor(labels[picks])).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            scores.append(model.eval()(unknown).softmax(1).numpy())
    return np.mean(scores, axis=0)


def network(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((channels, 12, 1), (12, 24, 2), (24, 48, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 2))
