"""The tile index: each tile's position, scores, label and split."""
