"""Serve a dataset's pixels to a model.

`tile_dataset` serves the indexed tiles that `selection` picks, and `preprocessor` serves the tiles of a new
slide. Both read them through `slide_tiles`. `augmentation` jitters their stains, `torch_normalizer`
normalises and jitters on the model's device, and `arrays` opens a whole slide as lazy arrays.
"""
