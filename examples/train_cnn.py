"""Train a small CNN on some centres and test it on another: on raw RGB, normalised RGB and concentrations.

    stainops demo demo
    stainops tiles demo --size 64 --mpp 1
    python examples/train_cnn.py demo

The demo's cohort is synthetic, so its figures show that the code works and say nothing of real tissue.
Any dataset with patients and at least two labels will do. It needs torch and, for raw RGB, the slides.
"""

import argparse

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import stainops
from stainops.errors import StainopsError

INPUTS = {"raw RGB": "raw", "normalised RGB": "normalized", "concentrations": "scaled"}
BATCH = 32


def network(channels: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((channels, 12), (12, 24), (24, 48)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes))


def as_floats(image: np.ndarray) -> np.ndarray:
    return image / np.float32(255) if image.dtype == np.uint8 else image


def train_model(tiles: stainops.TileDataset, steps: int, workers: int) -> nn.Module:
    """Return a new network, trained on `steps` batches of random tiles."""
    model = network(len(tiles[0][0]), len(tiles.classes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    sampler = RandomSampler(tiles, num_samples=steps * BATCH)
    for images, labels in DataLoader(tiles, BATCH, sampler=sampler, num_workers=workers):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def auc(model: nn.Module, tiles: stainops.TileDataset, workers: int) -> float:
    """Return the one-against-the-rest AUC, averaged over the classes that occur among the tiles."""
    batches = DataLoader(tiles, BATCH, num_workers=workers)
    scores = torch.cat([model(images).double().log_softmax(1) for images, _ in batches]).numpy()
    aucs = []
    for label in np.unique(tiles.labels):
        positives, negatives = scores[tiles.labels == label, label], scores[tiles.labels != label, label]
        aucs.append(mannwhitneyu(positives, negatives).statistic / positives.size / negatives.size)
    return float(np.mean(aucs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dest", help="a dataset, after `stainops tiles`")
    parser.add_argument("--hold-out", metavar="CENTRE", help="the centre to test on; default: the last")
    parser.add_argument("--steps", type=int, default=100, help="batches to train on")
    parser.add_argument("--workers", type=int, default=0, help="DataLoader processes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    everything = stainops.TileDataset(options.dest)
    last = everything.tile(-1)
    centre = options.hold_out or last.centre
    if "/demo-archive/" in stainops.open_slide(options.dest, last.slide_id).record.source:
        print("This cohort is synthetic: the figures say nothing of real tissue.")
    if len(everything.classes) < 2:
        parser.error("the tiles need two labels; give `stainops tiles` a --table or --annotations")

    for name, output in INPUTS.items():
        shared = {"output": output, "hold_out": centre, "classes": everything.classes, "transform": as_floats}
        train, test = (stainops.TileDataset(options.dest, split, **shared) for split in ("train", "test"))
        if len(np.unique(test.labels)) < 2:
            parser.error(f"{centre} has tiles of one label only; choose another with --hold-out")
        torch.manual_seed(options.seed)
        score = auc(train_model(train, options.steps, options.workers), test, options.workers)
        print(f"{name:<15} AUC {score:.3f} on {len(test):,} tiles of {centre}, from {len(train):,} elsewhere")


if __name__ == "__main__":
    try:
        main()
    except StainopsError as error:
        raise SystemExit(f"error: {error}") from None
