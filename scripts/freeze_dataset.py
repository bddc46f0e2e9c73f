"""Keep a small dataset of the current format version, for every later release to open.

    python -m scripts.freeze_dataset

Its slides are synthetic. They go through a bucket, so that no record names a folder of this machine.
"""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from stainops.storage import Location
from stainops.store.dataset import FORMAT_VERSION
from stainops.synthetic import CENTRES, render, tissue, write_slide
from stainops.training.index import write_tiles
from tests.support.datasets import run_here
from tests.support.s3 import s3_server

BUCKET = f"format-{FORMAT_VERSION}"
TABLE = "slide,patient,label\nsmall,007,normal\nlong,031,tumour\n"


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


def main() -> None:
    target = Path(__file__).parents[1] / f"tests/released/{BUCKET}.zip"
    if target.exists():
        sys.exit(f"{target.name} exists, and a released dataset never changes")
    with tempfile.TemporaryDirectory() as scratch, s3_server(Path(scratch, "s3")) as server:
        os.environ.update(server.environment)
        write_archive(Path(scratch, "in"))
        server.client().create_bucket(Bucket=BUCKET)
        bucket = Location.parse(f"s3://{BUCKET}")
        server.upload(Path(scratch, "in"), f"{bucket}/in")
        run_here(bucket / "in", bucket / "out", table=f"{bucket}/in/cohort.csv")
        write_tiles(f"{bucket}/out", size=64)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as frozen:
            for entry in bucket.entries():
                key = entry.location.key_under(bucket) or ""
                if "/lease/" not in key and key != "out/report.html":
                    frozen.writestr(key, entry.location.read())


if __name__ == "__main__":
    main()
