"""The tile index: a table with the position, scores, label and split of every tile of a dataset.

`indexer` builds it from `options`. A cutter lists each slide's tiles (`cutting` and `grid` for whole slides,
`patches` for patches), `labels` and `targets` say what a model is to predict, `splits` assigns patients to
splits and folds, and `index` writes and reads the file.
"""
