"""From a dataset to a model: tile index, splits, torch dataset and export."""
