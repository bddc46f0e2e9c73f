"""The record of how an encoder was run, which a feature set stores and a `Preprocessor` carries."""

from typing import Literal

from stainops.models import Frozen

Precision = Literal["float32", "bfloat16", "float16"]
Pooling = Literal[
    "class token", "class token and mean", "mean", "attention", "projection", "pooler", "model's output"
]
Channels = tuple[float, float, float]


class EncoderRecord(Frozen):
    """Everything that decides an encoder's features. It holds no local path, so it is safe to share."""

    name: str
    """A repository on Hugging Face, a module:function, or the last part of a local path."""
    source: Literal["hub", "files", "function"]
    revision: str
    """The commit on Hugging Face, or else the digest."""
    digest: str
    """A digest of the model's files, or of a function's code and weights. It identifies a local copy."""
    preset: str | None = None
    mean: Channels
    sd: Channels
    """The SD of each channel. Like the mean, it is for pixels that run from 0 to 1."""
    side: int
    """The side in pixels of the images that the model is given, after any resizing or cropping."""
    pooling: Pooling
    precision: Precision

    def __str__(self) -> str:
        name = f"{self.preset} from {self.name}" if self.preset else self.name
        mean, sd = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.sd))
        given = f"{self.side} px, mean {mean}, SD {sd}"
        return f"{name} at {self.revision[:12]}: {given}, {self.pooling}, {self.precision}"

    def difference(self, other: "EncoderRecord") -> str | None:
        """Describe why another record's features cannot be mixed with these, or return None if they can.

        The names do not count, because weights may move. Nor does the precision, which changes little.
        """
        for field in ("digest", "preset", "mean", "sd", "side", "pooling"):
            if (ours := getattr(self, field)) != (theirs := getattr(other, field)):
                return f"the {field} {ours}, not {theirs}"
        return None
