"""What each flag means, and what its amount counts, in words for a pathologist."""

FLAG_MEANINGS = {
    "artefacts": "There is much blood, pigment or dirt. It was kept out of the fit.",
    "blurred": "The scan is out of focus.",
    "coverslip edge": "The edge of the coverslip was scanned. It was kept out of the fit and the tiles.",
    "faded": "The staining is very weak.",
    "fallback": "The two stains could not be told apart as usual, so safer colours were assumed.",
    "folds": "The section is folded. The folds were kept out of the fit.",
    "gain bounded": "A stain was too weak or too strong to be brought all the way to the reference.",
    "low resolution": "The pixels are too large to show nuclei, so the stains' colours are uncertain.",
    "one stain": "Only one of the two stains can be seen.",
    "overruled": "The slide would have been rejected, and was accepted on request.",
    "pen": "There is pen. It was kept out of the fit and the tiles, and is still in the images.",
    "poor fit": "Two stains do not explain the slide's colours well.",
    "unusual colour": "The colour is unusual for H&E.",
}
_AMOUNTS = {
    "artefacts": "they cover {:.0%} as much as the section",
    "blurred": "sharpness is {:.2f}, where crisp edges give 0.67",
    "coverslip edge": "it covers {:.1%} as much as the section",
    "faded": "the darkest tissue has an optical density of {:.2f}",
    "folds": "{:.1%} of the section is folded",
    "low resolution": "a pixel is {:.1f} µm wide",
    "one stain": "the hues span {:.2f}, where two stains span about 0.4",
    "pen": "ink covers {:.1%} as much as the section",
    "poor fit": "the two stains leave {:.0%} of the density unexplained",
    "unusual colour": "{:.0%} of the tissue has a colour that H&E seldom has",
}


def how_much(flag: str, amount: float) -> str:
    """A clause such as "ink covers 12.0% as much as the section"."""
    return _AMOUNTS.get(flag, "{:.2g}").format(amount)
