"""Arithmetic on one pixel, written once for compiled loops, NumPy and torch.

A formula uses operators and the functions here, and never branches. So a value may be one number in a loop
that the compiler turns into SIMD, or a whole plane of any array library. Constants are float32, since a
Python float would make compiled code work in double precision.

Numba, as every inner loop uses it.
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

Value = Any
Pixel = tuple[Value, Value, Value]
Triple = tuple[np.float32, np.float32, np.float32]
Function = TypeVar("Function", bound=Callable[..., Any])

FAST: Any = {"error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
ZERO, ONE, HUGE = np.array([0, 1, 1e30], np.float32)


def formula(function: Function) -> Function:
    """Let compiled loops call a function, which stays plain Python for everything else."""
    return register_jitable(forceinline=True, **FAST)(function)


def triple(values: ArrayLike) -> Triple:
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
def mix(first: Pixel, of_first: Value, second: Pixel, of_second: Value) -> Pixel:
    return (
        first[0] * of_first + second[0] * of_second,
        first[1] * of_first + second[1] * of_second,
        first[2] * of_first + second[2] * of_second,
    )


@formula
def ease(value: Value) -> Value:
    """0 below 0 and 1 above 1, with no corner between."""
    share = clip(value, ZERO, ONE)
    return share * share * (np.float32(3) - share - share)


def compiler(sources: Iterable[Path] = (), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `njit`. It keeps the compiled code on disk, if there is anywhere to write it.

    Numba watches only a function's own file. Other `sources` that it is made from go into its cache's name.
    """
    version = zlib.crc32(b"".join(path.read_bytes() for path in sorted(sources)))

    def compiled(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{version:x}"
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # a read-only install, and no home folder
            return njit(nogil=True, **options)(function)

    return compiled
