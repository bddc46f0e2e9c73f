"""An archive and its dataset, which a test changes step by step as a user would."""

import io
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import stainops
from stainops.curation.forget import forget, plan_deletion
from stainops.curation.review import review
from stainops.curation.verify import verify
from stainops.notices import collect_notices
from stainops.pipeline.updates import edit_dataset
from stainops.storage import Location, local
from stainops.store.dataset import Dataset
from stainops.synthetic import write_slide
from tests.support.archives import field, table
from tests.support.datasets import run_here


class Scene:
    def __init__(self, folder):
        self.folder, self.source, self.dest = folder, folder / "in", folder / "out"

    def put(self, name, seed, *, rescan=False):
        """Write the tissue with this seed. A rescan has other colours and twice the resolution."""
        rgb = field("centre-b" if rescan else "centre-a", seed)
        if rescan:
            rgb = np.asarray(Image.fromarray(rgb).resize((800, 600), Image.Resampling.BICUBIC))
        write_slide(self.source / name, rgb, mpp=0.25 if rescan else 0.5)

    def csv(self, *lines, name="cohort.csv"):
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return str(self.folder / name)

    def run(self, **settings):
        with collect_notices() as self.notices:
            return run_here(self.source, self.dest, **settings)

    def tiles(self, **options):
        """Write the index, and return one of its rows for each slide."""
        self.summary = stainops.write_tiles(self.dest, **options)
        return pd.read_parquet(self.summary.file.path).groupby("slide_id").head(1).set_index("slide_id")

    def review(self, decisions):
        lines = (f"{slide},{decision}" for slide, decision in decisions.items())
        return review(str(self.dest), self.csv("slide,decision", *lines, name="decisions.csv"))

    def forget(self, patients=(), globs=()):
        with edit_dataset(self.dest) as index:
            forget(index, plan_deletion(index, patients, globs))

    def rename(self, *pairs):
        for old, new in pairs:
            (self.source / new).parent.mkdir(parents=True, exist_ok=True)
            (self.source / old).rename(self.source / new)

    def swap(self, first, second):
        self.rename((first, "aside"), (second, first), ("aside", second))

    def column(self, name):
        return {slide_id: row.get(name) for slide_id, row in table(self.dest).items()}

    def texts(self):
        """The name and content of everything under DEST. Parquet is compressed, so its cells are added."""
        texts = {}
        for path in self.dest.rglob("*"):
            name = str(path.relative_to(self.dest))
            content = path.read_bytes() if path.is_file() else b""
            if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
                content += pd.read_parquet(io.BytesIO(content)).to_csv().encode()
            texts[name] = name.encode() + content
        return texts

    def mentions(self, word):
        return sorted(name for name, text in self.texts().items() if word.encode() in text)

    def is_whole(self):
        return not any(finding.damage for finding in verify(Dataset.open(self.dest)))


@contextmanager
def killed_after(changes):
    """Let so many files be written, moved or deleted, and then stop the command as a kill would.

    The list that is yielded is empty if the command ended before that.
    """
    done, was_killed = count(), []

    def dying(change):
        def die_or_change(place, *arguments, **options):
            if "/lease/" not in str(getattr(place, "path", place)) and next(done) >= changes:
                was_killed.append(True)
                raise KeyboardInterrupt
            return change(place, *arguments, **options)

        return die_or_change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "delete", "delete_tree"):
            patch.setattr(Location, name, dying(getattr(Location, name)))
        patch.setattr(local, "rename", dying(local.rename))
        with suppress(KeyboardInterrupt):
            yield was_killed
