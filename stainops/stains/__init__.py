"""Stain separation and colour normalisation, on arrays alone. Nothing here reads slides or storage.

One of the `methods` estimates a slide's stain matrix from a `density.Sample`, and the result is kept in a
`profile.StainProfile`. A `colour_map.ColourMap` takes two profiles and one of the `matches`, and maps pixels
from the colours of one to those of the other.
"""
