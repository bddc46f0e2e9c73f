"""The files that TRIDENT, STAMP and CLAM look for. docs/sharing.md names the versions that were read."""

import io
import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stainops.errors import counted
from stainops.features.encoders.presets import Preset
from stainops.features.share.cohort import Cohort, SharedSlide
from stainops.features.share.names import csv_bytes
from stainops.features.share.options import ToolName
from stainops.notices import notify
from stainops.storage import Location
from stainops.tiles.bags.files import Attributes, Coordinates

Features = NDArray[np.float32]
Corners = tuple[NDArray[Any], Attributes]
"""The (n, 2) corners of a bag's tiles, and the attributes that say how to read them."""

_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Tool(ABC):
    """The layout of OUT for one tool."""

    features: str
    """The name of the feature set."""
    preset: Preset | None
    tiling: str
    """The magnification, size and overlap of the tiles, as TRIDENT names a folder after them."""

    title: ClassVar[str]
    modules: ClassVar[tuple[str, ...]] = ("h5py",)
    """The optional modules that are needed to write its bags."""
    opens_slides: ClassVar[bool] = True
    """Whether it finds a bag from the name of a slide's file. If not, it finds one from a bare stem."""

    @abstractmethod
    def bag_paths(self, name: str) -> list[str]:
        """Return the paths in OUT of the files that hold one slide's features."""

    @abstractmethod
    def tables(self, cohort: Cohort) -> dict[str, bytes]:
        """Return the content of each table and split file, by its path in OUT."""

    def corners(self, coordinates: Coordinates) -> Corners:
        """Return a bag's coordinates in the tool's units. Raise `UnreadableError` if those are unknown."""
        return coordinates.for_trident()

    @abstractmethod
    def write_bag(self, files: Sequence[Location], features: Features, corners: Corners) -> None:
        """Write a slide's (n, d) features to the locations of its `bag_paths`."""


class Trident(Tool):
    """OUT is TRIDENT's job folder, as it is once the patch features are extracted."""

    title = "TRIDENT"

    @property
    def _encoder(self) -> str:
        return (self.preset and self.preset.trident_name) or self.features

    def bag_paths(self, name: str) -> list[str]:
        return [f"{self.tiling}/features_{self._encoder}/{name}.h5"]

    def write_bag(self, files: Sequence[Location], features: Features, corners: Corners) -> None:
        (file,), (coords, attributes) = files, corners
        own = {"encoder": self._encoder, "name": attributes["name"]}
        _write_h5(file, {"features": features, "coords": coords}, {"features": own, "coords": attributes})

    def tables(self, cohort: Cohort) -> dict[str, bytes]:
        return {"wsi_list.csv": csv_bytes(["wsi", "mpp"], paired)} if (paired := cohort.paired()) else {}


class Clam(Tool):
    """OUT is CLAM's folder of features, with the table and the split files of a task."""

    title = "CLAM"
    modules = ("h5py", "torch")
    opens_slides = False

    def bag_paths(self, name: str) -> list[str]:
        return [f"h5_files/{name}.h5", f"pt_files/{name}.pt"]

    def corners(self, coordinates: Coordinates) -> Corners:
        # CLAM reads `patch_size` pixels at `patch_level`. Only level 0 is alike in every slide's pyramid.
        coords, attributes = coordinates.for_trident()
        size = attributes["patch_size_level0"]
        return coords, {"name": attributes["name"], "patch_level": 0, "patch_size": size}

    def write_bag(self, files: Sequence[Location], features: Features, corners: Corners) -> None:
        import torch

        (h5_file, pt_file), (coords, attributes) = files, corners
        _write_h5(h5_file, {"features": features, "coords": coords}, {"coords": attributes})
        torch.save(torch.from_numpy(features), content := io.BytesIO())
        pt_file.write_stream([content.getbuffer()])

    def tables(self, cohort: Cohort) -> dict[str, bytes]:
        if cohort.task != "classification":
            notify(f"CLAM itself only classifies, so the columns for {cohort.task} need code of your own")
        slides = cohort.with_target()
        rows = ([slide.case, slide.name, *cohort.target(slide)] for slide in slides)
        tables = {"dataset.csv": csv_bytes(["case_id", "slide_id", *cohort.target_columns], rows)}
        schemes = {"splits/plain/splits_0.csv": [slide.split for slide in slides]} | {
            f"splits/folds/splits_{fold}.csv": [slide.fold_splits[fold] for slide in slides]
            for fold in cohort.folds
        }
        for path, splits in schemes.items():
            pairs = list(zip(slides, splits, strict=True))
            columns = {
                wanted: [slide.name for slide, split in pairs if split == wanted] for wanted in _SPLITS
            }
            if not any(columns.values()):
                continue
            if empty := [split for split, names in columns.items() if not names]:
                notify(f"{path} has no {' or '.join(empty)} slide, and CLAM needs all three splits")
            rows = ([number, *names] for number, names in enumerate(zip_longest(*columns.values())))
            tables[path] = csv_bytes(["", *_SPLITS], rows)
        return tables


class Stamp(Tool):
    """OUT has STAMP's folder of features, its two tables for each of its commands, and its configuration.

    `stamp train` draws its own validation patients from its tables, and `stamp crossval` has none, so both
    get our train and val patients as one set. No table that is trained on has a reserved patient.
    """

    title = "STAMP"

    def bag_paths(self, name: str) -> list[str]:
        return [f"features/{name}.h5"]

    def corners(self, coordinates: Coordinates) -> Corners:
        return coordinates.for_stamp()

    def write_bag(self, files: Sequence[Location], features: Features, corners: Corners) -> None:
        (file,), (coords, attributes) = files, corners
        # The prefix keeps a slide encoder from taking other features for its own, by their folder's name.
        extractor = (self.preset and self.preset.stamp_name) or f"stainops_{self.features}"
        _write_h5(file, {"feats": features, "coords": coords}, {"/": {**attributes, "extractor": extractor}})

    def tables(self, cohort: Cohort) -> dict[str, bytes]:
        slides = _of_patients_with_one_target(cohort)
        parts = {
            "train": [slide for slide in slides if slide.split in ("train", "val")],
            "test": [slide for slide in slides if slide.split == "test"],
            "folds": [slide for slide in slides if "test" in slide.fold_splits],
        }
        parts = {part: members for part, members in parts.items() if members}
        tables = {"config.yaml": _as_yaml(_stamp_config(cohort, parts)).encode()}
        for part, members in parts.items():
            files = ([slide.case, f"{slide.name}.h5"] for slide in members)
            patients = sorted({(slide.case, *cohort.target(slide)) for slide in members})
            tables[f"slide_table_{part}.csv"] = csv_bytes(["PATIENT", "FILENAME"], files)
            tables[f"clini_table_{part}.csv"] = csv_bytes(["PATIENT", *cohort.target_columns], patients)
        if "folds" in parts:
            splits = [_stamp_split(parts["folds"], fold) for fold in cohort.folds]
            tables["crossval/splits.json"] = json.dumps({"splits": splits}, indent=2).encode()
        return tables


TOOLS: dict[ToolName, type[Tool]] = {"trident": Trident, "stamp": Stamp, "clam": Clam}


def _of_patients_with_one_target(cohort: Cohort) -> list[SharedSlide]:
    """Return the slides that STAMP can learn from. It predicts one target for all slides of a patient."""
    slides, targets = cohort.with_target(), defaultdict(set)
    for slide in slides:
        targets[slide.case].add(cohort.target(slide))
    if mixed := sorted(case for case, distinct in targets.items() if len(distinct) > 1):
        notify(
            f"{counted(mixed, 'patients', '[is|are]')} left out of STAMP's tables: the slides differ in the "
            "target, and STAMP has one for each patient"
        )
    return [slide for slide in slides if len(targets[slide.case]) == 1]


def _stamp_split(slides: Sequence[SharedSlide], fold: int) -> dict[str, list[str]]:
    test = {slide.case for slide in slides if slide.fold_splits[fold] == "test"}
    train = {slide.case for slide in slides if slide.fold_splits[fold] in ("train", "val")}
    return {"train_patients": sorted(train - test), "test_patients": sorted(test)}


def _stamp_config(cohort: Cohort, parts: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return the sections of config.yaml for the tables that there are. Its paths are relative to OUT."""
    is_survival = cohort.task == "survival"
    labels = ("time_label", "status_label") if is_survival else ("ground_truth_label",)
    model = "training/model.ckpt"
    commands: dict[str, tuple[str, dict[str, Any]]] = {
        "train": ("training", {"task": cohort.task}),
        "test": ("deployment", {"checkpoint_paths": [model]}),
        "folds": ("crossval", {"task": cohort.task, "n_splits": len(cohort.folds)}),
    }
    config: dict[str, dict[str, Any]] = {}
    for part in parts:
        section, own = commands[part]
        config[section] = {
            "output_dir": section,
            "feature_dir": "features",
            "slide_table": f"slide_table_{part}.csv",
            "clini_table": f"clini_table_{part}.csv",
            **dict(zip(labels, cohort.target_columns, strict=True)),
            **own,
        }
    if paths := [path for path, _ in cohort.paired()]:
        config["heatmaps"] = {
            "output_dir": "heatmaps",
            "feature_dir": "features",
            "checkpoint_path": model,
            "wsi_dir": ".",
            "slide_paths": paths,
        }
    return config


def _as_yaml(config: Mapping[str, Mapping[str, Any]]) -> str:
    """Return sections of values and lists as YAML, of which a JSON value is a valid part."""
    lines = []
    for section, values in config.items():
        lines.append(f"{section}:")
        for name, value in values.items():
            text = json.dumps(value, ensure_ascii=False, indent=4).replace("\n]", "\n  ]")
            lines.append(f"  {name}: {text}")
    return "\n".join([*lines, ""]).encode(errors="backslashreplace").decode()


def _write_h5(
    target: Location, arrays: Mapping[str, NDArray[Any]], attributes: Mapping[str, Attributes]
) -> None:
    """Write an h5 file. It is composed in memory, because HDF5 cannot recover from a full disk."""
    import h5py

    with h5py.File(content := io.BytesIO(), "w") as file:
        for name, array in arrays.items():
            file[name] = array
        for name, values in attributes.items():
            file[name].attrs.update(values)
    target.write_stream([content.getbuffer()])
