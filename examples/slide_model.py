"""From slides to a slide-level model: attention over each slide's features, tested in folds of patients.

    stainops demo demo
    stainops tiles demo --size 224 --folds 3
    stainops embed demo --encoder facebook/dinov2-small
    python examples/slide_model.py demo dinov2-small

The demo's cohort is synthetic, so its figures show that the code works and say nothing of real tissue.
Any dataset whose slides have patients and labels will do. This needs stainops[embed].
"""

import argparse

import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from stainops import BagDataset


class Attention(nn.Module):
    """A classifier of the weighted mean of a slide's tiles, with learnt weights (Ilse et al. 2018)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.tile = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, 128), nn.ReLU())
        self.weight = nn.Sequential(nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 1), nn.Softmax(0))
        self.head = nn.Linear(128, classes)

    def forward(self, bag: torch.Tensor) -> torch.Tensor:
        """Return the (1, classes) logits of one slide, from the (tiles, features) of its bag."""
        tiles = self.tile(bag)
        return self.head(self.weight(tiles).T @ tiles)


def train(bags: Dataset, features: int, classes: int, epochs: int) -> Attention:
    """Return a model trained on these bags, one at a time, since they differ in length."""
    model = Attention(features, classes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for _ in range(epochs):
        for bag, label in DataLoader(bags, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(bag[0]), label).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dest", help="a dataset, after `stainops tiles --folds K` and `embed`")
    parser.add_argument("name", help="a folder in DEST/features")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    classes = BagDataset(options.dest, options.name).classes
    bags = BagDataset(options.dest, options.name, classes=classes)  # This leaves out unlabelled slides.
    folds = [bags.slide(number).fold for number in range(len(bags))]
    if len(classes) < 2 or set(folds) == {None}:
        parser.error("the slides need folds and two labels; give `stainops tiles` --folds and a --table")

    torch.manual_seed(0)
    labels, scores = [], []
    for fold in sorted(set(folds) - {None}):
        others = Subset(bags, [number for number, own in enumerate(folds) if own not in (fold, None)])
        model = train(others, others[0][0].shape[1], len(classes), options.epochs)
        with torch.no_grad():
            for bag, label in Subset(bags, [number for number, own in enumerate(folds) if own == fold]):
                labels.append(label)
                scores.append(model(torch.from_numpy(bag)).softmax(1)[0].tolist())
    for number, name in enumerate(classes):
        auc = roc_auc_score([label == number for label in labels], [score[number] for score in scores])
        print(f"{name}: AUC {auc:.3f} over {len(labels)} slides, each from a fold that was left out")


if __name__ == "__main__":
    main()
