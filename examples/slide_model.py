"""From slides to a slide-level model: attention over each slide's features, tested in folds of patients.

    stainops demo demo
    stainops tiles demo --size 224 --folds 3
    stainops embed demo --encoder facebook/dinov2-small
    python examples/slide_model.py demo dinov2-small

The demo's cohort is synthetic, so its figures show that the code works and say nothing of real tissue.
Any local dataset whose slides have patients and labels will do. This needs stainops[embed].
"""

import argparse
from pathlib import Path

import h5py
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn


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


def read_bag(path: Path) -> torch.Tensor:
    with h5py.File(path) as file:
        return torch.from_numpy(file["features"][:])


def train(slides: pd.DataFrame, classes: int, epochs: int) -> Attention:
    """Return a model trained on these slides, one at a time. Each row has a `bag` path and a `target`."""
    model = Attention(read_bag(slides["bag"].iloc[0]).shape[1], classes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for epoch in range(epochs):
        for slide in slides.sample(frac=1, random_state=epoch).itertuples():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(read_bag(slide.bag)), torch.tensor([slide.target])).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dest", type=Path, help="a dataset, after `stainops tiles --folds K` and `embed`")
    parser.add_argument("name", help="a folder in DEST/features")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    index = pd.read_parquet(options.dest / "tiles.parquet", columns=["slide_id", "slide_label", "fold"])
    slides = index.drop_duplicates().dropna().reset_index(drop=True)
    slides["bag"] = [options.dest / "features" / options.name / f"{name}.h5" for name in slides["slide_id"]]
    slides["target"], classes = pd.factorize(slides["slide_label"], sort=True)
    if len(classes) < 2:
        parser.error("the slides need folds and two labels; give `stainops tiles` --folds and a --table")
    if missing := [bag for bag in slides["bag"] if not bag.exists()]:
        parser.error(f"there is no {missing[0]}; run `stainops embed`")

    torch.manual_seed(0)
    scores = torch.empty(len(slides), len(classes))
    for fold, test in slides.groupby("fold"):
        model = train(slides[slides["fold"] != fold], len(classes), options.epochs)
        with torch.no_grad():
            scores[test.index.tolist()] = torch.cat([model(read_bag(bag)) for bag in test["bag"]]).softmax(1)
    for number, label in enumerate(classes):
        auc = roc_auc_score(slides["target"] == number, scores[:, number].numpy())
        print(f"{label}: AUC {auc:.3f} over {len(slides)} slides, each from a fold that was left out")


if __name__ == "__main__":
    main()
