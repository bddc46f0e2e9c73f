"""What is known about one slide's colour."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator


def _frozen_array(value: Any) -> NDArray[np.float64]:
    array = np.array(value, dtype=np.float64)
    array.flags.writeable = False
    return array


Array = Annotated[NDArray[np.float64], PlainValidator(_frozen_array), PlainSerializer(np.ndarray.tolist)]

STAIN_NAMES = ("haematoxylin", "eosin", "residual")


class StainProfile(BaseModel):
    """A slide's stain vectors, glass colour and stain strengths."""

    model_config = ConfigDict(frozen=True)

    matrix: Array
    """(3, n). Rows are R, G, B; unit columns are haematoxylin, eosin and, if n is 3, the residual."""
    white: Array
    """(3,) the colour of the slide's glass, from 0 to 255."""
    p99: Array
    """(n,) the 99th percentile of each concentration over the slide's tissue."""
    method: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StainProfile) and self.model_dump() == other.model_dump()
