"""What 100,000 tiny patches cost, beside a tenth as many: memory, objects in DEST, and CPU time.

    python -m benchmarks.patches

The larger of the two slides has 56% of the patches, which makes it as large as any in Camelyon17-WILDS.
"""

import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.processes import stainops
from tests.support.patches import cut_patches, put_table

COUNTS = (10_000, 100_000)
SHARES = {"centre-a": 0.56, "centre-b": 0.44}
SIZE = (64, 64)
DIFFERENT = 500  # patches of a slide, which are then repeated


def write_patches(source: Path, count: int) -> Path:
    rows = []
    for seed, (centre, share) in enumerate(SHARES.items()):
        (source / centre).mkdir(parents=True)
        paths = [f"{centre}/{number}.png" for number in range(round(share * count))]
        for path, patch in zip(paths, cut_patches(centre, seed, SIZE, DIFFERENT), strict=False):
            Image.fromarray(patch).save(source / path)
        for path, earlier in zip(paths[DIFFERENT:], paths, strict=False):
            (source / path).hardlink_to(source / earlier)
        rows += ({"patch": path, "slide": centre, "label": n % 2} for n, path in enumerate(paths))
    return put_table(source / "patches.csv", rows)


def main() -> None:
    print(f"{'patches':>8} {'command':<10} {'CPU s':>6} {'driver MiB':>11} {'worker MiB':>11} {'objects':>8}")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            source, dest = Path(scratch, "source"), Path(scratch, "dest")
            run = "run", source, dest, "--patches", write_patches(source, count), "--workers", 1
            for name, arguments in {"run": run, "run again": run, "tiles": ("tiles", dest)}.items():
                cost, objects = stainops(*arguments), sum(path.is_file() for path in dest.rglob("*"))
                memory = f"{cost.driver_mib:11.0f} {cost.worker_mib:11.0f}"
                print(f"{count:8,} {name:<10} {cost.process_cpu:6.1f} {memory} {objects:8}", flush=True)


if __name__ == "__main__":
    main()
