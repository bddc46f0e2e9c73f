"""The CPU time to fit and normalise one image, beside torchstain's Macenko, on one thread.

    STAINOPS_TEST_DATA=FOLDER python -m benchmarks.one_image

It needs the `peers` dependency group. Each contender gets the image in the form that it takes, and torchstain
is spared its images of single stains. Each time is the mean over the images of the least of several runs.
"""

import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torchstain.base.normalizers import MacenkoNormalizer

import stainops
from benchmarks.scorecard import read
from stainops.stains.density import RGB

RUNS = {224: 7, 1000: 2}  # by the side of the image


def contenders(image: RGB) -> dict[str, Callable[[], object]]:
    tensor = torch.from_numpy(image).permute(2, 0, 1).float().contiguous()
    return {
        "torchstain, NumPy": partial(MacenkoNormalizer("numpy").normalize, image, stains=False),
        "torchstain, torch": partial(MacenkoNormalizer("torch").normalize, tensor, stains=False),
        "`normalize(image)`": lambda: stainops.normalize(image),
        "`normalize(image, fit(image))`": lambda: stainops.normalize(image, stainops.fit(image)),
    }


def milliseconds(images: list[RGB], side: int) -> dict[str, float]:
    """The contenders take turns on the middle of each image, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {}
    for image in images:
        top, left = ((length - side) // 2 for length in image.shape[:2])
        for name, work in contenders(image[top : top + side, left : left + side].copy()).items():
            times.setdefault(name, []).append(min(_cpu_seconds(work) for _ in range(RUNS[side])))
    return {name: 1000 * float(np.mean(seconds)) for name, seconds in times.items()}


def main() -> None:
    if not (data := os.environ.get("STAINOPS_TEST_DATA")):
        sys.exit("set STAINOPS_TEST_DATA to the folder of real images")
    logging.getLogger("stainops").setLevel(logging.ERROR)  # flags would bury the table
    images = [read(path) for path in sorted(Path(data).glob("centres/*/*"))]
    torch.set_num_threads(1)
    print("| Image | Work | CPU ms | Speed beside the faster torchstain |\n|---|---|---|---|")
    with threadpool_limits(1):
        for side in RUNS:
            times = milliseconds(images, side)
            peer = min(value for name, value in times.items() if name.startswith("torchstain"))
            for name, value in times.items():
                print(f"| {side:,} px | {name} | {value:.1f} | {peer / value:.2f} |", flush=True)


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    main()
