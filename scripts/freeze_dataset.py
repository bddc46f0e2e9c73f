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

import stainops
from stainops.curation.review import review
from stainops.storage import Location
from stainops.store.dataset import FORMAT_VERSION
from stainops.synthetic import CENTRES, render, tissue, write_slide
from stainops.tiles.indexer import write_tiles
from tests.support.datasets import run_here
from tests.support.s3 import s3_server

BUCKET = f"format-{FORMAT_VERSION}"
TABLE = "slide,patient,label,age\nsmall,007,normal,61\nlong,031,tumour,58\n"
REVIEW = "slide,decision,note\nsmall,keep,sharp enough\n"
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


def means():
    """An encoder whose features are a tile's mean colour."""
    return lambda images: images.mean((2, 3))


def freeze_computed_tiles(scratch: Path, bucket: Location) -> None:
    """A dataset that stores no pixels and halves its 40x slide, with its tiles and its preprocessor."""
    field = render(tissue(400, 400, seed=2, mpp=0.2527, glass=False), CENTRES["centre-c"], seed=2)
    write_slide(scratch / "fine.tiff", field, mpp=0.2527, tile=512)
    (bucket / "fine/fine.tiff").write((scratch / "fine.tiff").read_bytes())
    run_here(bucket / "fine", dest := bucket / "fine-out", outputs="none", mpp=0.5)
    write_tiles(str(dest), size=64)
    stainops.Preprocessor.from_dataset(str(dest)).save(scratch / "preprocessor.json")
    np.save(scratch / "tiles.npy", [image for image, _ in stainops.TileDataset(str(dest))])
    for name in ("preprocessor.json", "tiles.npy"):
        (bucket / name).write((scratch / name).read_bytes())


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
        table = f"{bucket}/in/cohort.csv"
        run_here(bucket / "in", bucket / "out", table=table, keep_columns="age", outputs=outputs)
        (bucket / "review.csv").write(REVIEW.encode())
        review(f"{bucket}/out", f"{bucket}/review.csv")
        for name in (None, "frozen"):
            write_tiles(f"{bucket}/out", size=64, name=name)
        stainops.embed(f"{bucket}/out", "scripts.freeze_dataset:means", name="means", engine="inline")
        freeze_computed_tiles(Path(scratch), bucket)
        run_here(bucket / "patches", bucket / "patches-out", patches=f"{bucket}/patches/patches.csv")
        write_tiles(f"{bucket}/patches-out")
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as frozen:
            for entry in bucket.entries():
                key = entry.location.path_under(bucket) or ""
                if "/lease/" not in key and not key.endswith("report.html"):
                    frozen.writestr(key, entry.location.read())


if __name__ == "__main__":
    main()
