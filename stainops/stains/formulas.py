"""Building blocks for per-pixel arithmetic that is written once and runs under Numba, NumPy and torch.

A formula uses only operators and the functions here, and never branches. Each value may therefore be one
number in a loop that the compiler vectorises, or a whole plane of any array library. Constants are float32,
because a Python float would make compiled code work in double precision.

`formula` marks such a function, and `compiler` makes the decorator for the package's compiled loops.
"""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from array_api_compat import array_namespace
from numba import njit
from numba.extending import overload, register_jitable
from numpy.typing import ArrayLike

Value = Any  # one float32 in compiled code, or else a whole plane of a NumPy array or torch tensor
Pixel = tuple[Value, Value, Value]
Triple = tuple[np.float32, np.float32, np.float32]
Function = TypeVar("Function", bound=Callable[..., Any])

FAST: Any = {"error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
ZERO, ONE, HUGE = np.array([0, 1, 1e30], np.float32)


def formula(function: Function) -> Function:
    """Let Numba-compiled code call and inline a function, which stays plain Python for other callers."""
    return register_jitable(forceinline=True, **FAST)(function)


def compiler(dependencies: Iterable[Path] = (), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `njit(**options)` that caches compiled code on disk where possible.

    Numba invalidates its cache only when the function's own file changes. `dependencies` are the other source
    files that the compiled code is built from. Their checksum becomes part of the cache's name.
    """
    version = zlib.crc32(b"".join(path.read_bytes() for path in sorted(dependencies)))

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{version:x}"
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # Numba cannot cache in a read-only install with no home folder.
            return njit(nogil=True, **options)(function)

    return decorate


def triple(values: ArrayLike) -> Triple:
    """Convert three numbers to a tuple of float32 scalars, which compiled code and formulas can take."""
    first, second, third = np.asarray(values, np.float32)
    return first, second, third


def clip(value: Value, low: np.float32, high: np.float32) -> Value:
    return value.clip(low, high)


def log10(value: Value) -> Value:
    return array_namespace(value).log10(value)


@overload(clip, jit_options=FAST)
def _clip_number(value, low, high):  # type: ignore[no-untyped-def]
    return lambda value, low, high: min(max(value, low), high)


@overload(log10, jit_options=FAST)
def _log10_number(value):  # type: ignore[no-untyped-def]
    return lambda value: np.log10(value)


@formula
def dot(pixel: Pixel, weights: Triple) -> Value:
    return pixel[0] * weights[0] + pixel[1] * weights[1] + pixel[2] * weights[2]


@formula
def mix(first: Pixel, first_weight: Value, second: Pixel, second_weight: Value) -> Pixel:
    """Return the weighted sum of two pixels."""
    return (
        first[0] * first_weight + second[0] * second_weight,
        first[1] * first_weight + second[1] * second_weight,
        first[2] * first_weight + second[2] * second_weight,
    )


@formula
def ease(value: Value) -> Value:
    """Return the smoothstep of a value: 0 below 0, 1 above 1, and a smooth S-curve in between."""
    fraction = clip(value, ZERO, ONE)
    return fraction * fraction * (np.float32(3) - fraction - fraction)
