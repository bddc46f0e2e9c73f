"""Keep small datasets of the current format version, for every later release to open.

    python -m scripts.freeze_dataset

Their slides are synthetic. They go through a bucket, so that no record names a folder of this machine.
"""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from stainops.storage import Location
from stainops.store.dataset import FORMAT_VERSION
from stainops.synthetic import CENTRES, render, tissue, write_slide
from stainops.tiles.indexer import write_tiles
from tests.support.datasets import run_here
from tests.support.s3 import s3_server

BUCKET = f"format-{FORMAT_VERSION}"
TABLE = "slide,patient,label,age\nsmall,007,normal,61\nlong,031,tumour,58\n"
PATCHES = "patch,slide,patient,label\n" + "".join(f"{i}.png,one,007,{'ab'[i % 2]}\n" for i in range(6))


def write_archive(folder: Path) -> None:
    """A slide of one chunk, one of two tiers that is mostly glass, a rejected one and a failed one."""
    staining = CENTRES["centre-a"]
    field = render(tissue(240, 130, seed=0, glass=False), staining, seed=0)
    strip = np.full((130, 4400, 3), staining.white, np.uint8)
    write_slide(folder / "a/blank.tiff", strip[:, :300])
    write_slide(folder / "a/small.tiff", field)
    strip[:, 4000:4240] = field
    write_slide(folder / "b/long.tiff", strip)
    (folder / "b/empty.svs").touch()
    (folder / "cohort.csv").write_text(TABLE)


def write_patches(folder: Path) -> None:
    field = render(tissue(384, 64, seed=1, glass=False), CENTRES["centre-b"], seed=1)
    folder.mkdir()
    for number, patch in enumerate(np.hsplit(field, 6)):
        Image.fromarray(patch).save(folder / f"{number}.png")
    (folder / "patches.csv").write_text(PATCHES)


def main() -> None:
    target = Path(__file__).parents[1] / f"tests/released/{BUCKET}.zip"
    if target.exists():
        sys.exit(f"{target.name} exists, and a released dataset never changes")
    with tempfile.TemporaryDirectory() as scratch, s3_server(Path(scratch, "s3")) as server:
        os.environ.update(server.environment)
        write_archive(Path(scratch, "in"))
        write_patches(Path(scratch, "patches"))
        server.client().create_bucket(Bucket=BUCKET)
        bucket = Location.parse(f"s3://{BUCKET}")
        for folder in ("in", "patches"):
            server.upload(Path(scratch, folder), f"{bucket}/{folder}")
        outputs = "concentrations,normalized,tiff"
        run_here(bucket / "in", bucket / "out", table=f"{bucket}/in/cohort.csv", outputs=outputs)
        for name in (None, "frozen"):
            write_tiles(f"{bucket}/out", size=64, name=name)
        run_here(bucket / "patches", bucket / "patches-out", patches=f"{bucket}/patches/patches.csv")
        write_tiles(f"{bucket}/patches-out")
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as frozen:
            for entry in bucket.entries():
                key = entry.location.path_under(bucket) or ""
                if "/lease/" not in key and not key.endswith("report.html"):
                    frozen.writestr(key, entry.location.read())


if __name__ == "__main__":
    main()
