"""Medians and quantiles that equal NumPy's, at a fraction of the cost.

A fit takes about a hundred of them. NumPy selects one rank with vector instructions. Its own `median` and
`quantile` select several at once without them, and spend longer on their arguments than on a small array.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def median(values: NDArray[Any]) -> Any:
    """Return the median of a 1D array, or of each row of a 2D one. The array must not be empty."""
    return quantile(values, 0.5)


def quantile(values: NDArray[Any], share: float) -> Any:
    """Return the quantile at `share`, from 0 to 1, of a 1D array or of each row of a 2D one."""
    below, fraction = divmod(share * (values.shape[-1] - 1), 1)
    ordered = values.astype(np.promote_types(values.dtype, np.float32), order="C")
    ordered.partition(rank := int(below))
    low = ordered.T[rank]
    return low + (np.minimum.reduce(ordered.T[rank + 1 :]) - low) * fraction if fraction else low
