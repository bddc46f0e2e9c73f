"""`stainops embed` beside its bare encoder, and its memory on a small and a large slide.

    python -m benchmarks.embedding [speed] [memory]

The bare encoder is DINOv2-small in float32, in one process for each CPU, on tiles that are already in
memory. `embed` chooses its own precision, and its features are compared with those of float32.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import stainops
from benchmarks import processes, slides
from tests.support.datasets import build_dataset

ENCODER = "facebook/dinov2-small"
CPUS = len(os.sched_getaffinity(0))
SIZE, BATCH, BATCHES = 224, 8, 8  # batches that are timed, for each CPU
WIDE = """
import torch

def features():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(32), torch.nn.Flatten())
"""


def bare_rate(barrier) -> float:
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    model, batch = AutoModel.from_pretrained(ENCODER).eval(), torch.randn(BATCH, 3, SIZE, SIZE)
    with torch.inference_mode():
        model(batch)
        barrier.wait()
        start = time.perf_counter()
        for _ in range(BATCHES):
            model(batch)
    return BATCH * BATCHES / (time.perf_counter() - start)


def embed_rate(dest: Path) -> tuple[float, float]:
    """Tiles a second once every actor is warm, and the seconds until the first features."""
    marks, start = [], time.perf_counter()
    stainops.embed(
        dest, ENCODER, batch_size=BATCH, progress=lambda n, _: marks.append((time.perf_counter(), n))
    )
    seconds, tiles = np.array(marks[-BATCHES * CPUS :]).T
    return np.polyfit(seconds, tiles, 1)[0], marks[0][0] - start


def least_cosine(dest: Path) -> float:
    with h5py.File(next(dest.glob("features/**/*.h5"))) as bag:
        features = bag["features"][:]
    encode = stainops.load_encoder(ENCODER, precision="float32")
    exact = np.concatenate([encode(image[None]) for image, _ in stainops.TileDataset(dest)])
    return (
        (features * exact).sum(1) / np.linalg.norm(features, axis=1) / np.linalg.norm(exact, axis=1)
    ).min()


def speed(scratch: Path) -> None:
    """With no stored pixels, which is the most work for the CPUs."""
    build_dataset(scratch / "slide.tiff", dest := scratch / "dest", outputs="none")
    across = (BATCH * (BATCHES + 6) * CPUS) ** 0.5
    stainops.write_tiles(dest, size=SIZE, stride=int(4096 / across), min_tissue=0, focus_samples=0)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(CPUS) as pool:
        bare = sum(pool.map(bare_rate, [manager.Barrier(CPUS)] * CPUS))
    ours, start = embed_rate(dest)
    print(f"Tiles a second on {CPUS} CPUs: bare {bare:.1f}, embed {ours:.1f}, or {ours / bare:.2f} times")
    print(f"The least cosine to float32, over all tiles: {least_cosine(dest):.5f}")
    print(f"The first features came after {start:.0f} s")


def memory(scratch: Path) -> None:
    """With 3,072 features of each tile, from an encoder that costs next to nothing."""
    (encoder := scratch / "wide.py").write_text(WIDE)
    build_dataset(scratch / "slide.tiff", dest := scratch / "stored", outputs="normalized")
    for stride in (64, 16):
        tiles = stainops.write_tiles(dest, size=32, stride=stride, focus_samples=0).tiles.total()
        cost = processes.stainops("embed", dest, "--encoder", f"{encoder}:features", "--name", str(stride))
        size = next(dest.glob(f"features/{stride}/**/*.h5")).stat().st_size >> 20
        peaks = f"driver {cost.driver_mib:.0f} MiB, any worker {cost.worker_mib:.0f} MiB"
        print(f"{tiles:,} tiles, a bag of {size} MiB: peak of the {peaks}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        slides.write_mosaic(Path(folder, "slide.tiff"), 4096)
        for name in sys.argv[1:] or ("speed", "memory"):
            {"speed": speed, "memory": memory}[name](Path(folder))
