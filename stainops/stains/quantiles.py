"""Medians and quantiles that equal NumPy's, at a fraction of the cost.

A fit takes about a hundred of them. NumPy sorts with vector instructions, but its own `median` and `quantile`
select without them, and spend longer on their arguments than a small array takes to sort.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def median(values: NDArray[Any]) -> Any:
    """Return the median along the last of one or two axes. It must not be empty."""
    return quantile(values, 0.5)


def quantile(values: NDArray[Any], share: float) -> Any:
    """Return the value that `share` of the `values` lie below, along the last axis."""
    return quantiles(values, share)[0]


def quantiles(values: NDArray[Any], *shares: float) -> list[Any]:
    """Return a quantile for each of `shares`, along the last of one or two axes. It must not be empty."""
    ordered = values.astype(np.promote_types(values.dtype, np.float32), order="C")
    ordered.sort()
    ordered, last = ordered.T, values.shape[-1] - 1
    found = []
    for share in shares:
        below, fraction = divmod(share * last, 1)
        low, high = ordered[int(below)], ordered[min(int(below) + 1, last)]
        found.append(low + (high - low) * fraction)
    return found
