"""Choose the folder, the options, the encoder and the tile index of one `stainops embed`.

A feature set is a folder of the bags that one encoder made with one tiling. Its recipe records how, so that
different features are never mixed in it, and so that its options need not be given again.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from stainops.errors import SetupError
from stainops.features.encoders.finding import Encoder, Hub, find_encoder, other_use_of_weights
from stainops.features.encoders.tiling import require_suitable_index
from stainops.features.options import EmbedOptions, FeatureOptions
from stainops.models import as_command_line
from stainops.storage import Location
from stainops.store.records import SOFTWARE
from stainops.tiles.bags.encoder_record import EncoderRecord
from stainops.tiles.bags.folders import Surveyor
from stainops.tiles.bags.recipe import FeatureRecipe, tiling_of
from stainops.tiles.index import IndexReader, index_file

_DEFAULTS = ("normalized", "trident")  # These options are left out of a feature set's default name.
# Consent to run a model's code is not remembered, or whoever can write to DEST could give it for the user.
_REMEMBERED = FeatureOptions.model_fields.keys() - {"name", "index", "trust_remote_code"}


@dataclass(frozen=True)
class FeatureSet:
    """A folder of bags, with the encoder and the tile index from which they are to be made."""

    folder: Location
    options: EmbedOptions
    """The options in force: those that were given, and for the rest the folder's."""
    recipe: FeatureRecipe
    encoder: Encoder
    index: IndexReader
    is_new: bool
    """Whether the folder has no recipe yet."""

    @classmethod
    def open(cls, root: Location, name: str, given: EmbedOptions, surveyor: Surveyor) -> Self:
        """Open a new or existing feature set, writing nothing. Raise if it holds other features."""
        folder = root / f"features/{name}"
        earlier = FeatureRecipe.read(folder)
        options = EmbedOptions.checked(**_remembered(earlier) | given.model_dump(exclude_unset=True))
        if not options.encoder:
            raise SetupError(f"there are no features at {folder} yet; give --encoder")
        file = _choose_index(root, options, earlier)
        index, encoder = surveyor.index(file), find_encoder(options.encoder, options.weights)
        require_suitable_index(encoder, index, str(root), options)
        is_same_model = earlier and isinstance(encoder, Hub) and earlier.encoder == encoder.name
        encoder = encoder.pin(earlier.revision if earlier and is_same_model else None)
        stored = options.model_dump(mode="json", include=_REMEMBERED, exclude_defaults=True)
        stored["encoder"] = _from_anywhere(options.encoder)
        if options.weights:
            stored["weights"] = str(Path(options.weights).expanduser().resolve())
        recipe = FeatureRecipe(
            encoder=encoder.name,
            revision=str(encoder.revision),
            pixels=options.pixels,
            layout=options.layout,
            index=str(file.path_under(root)),
            index_made=index.provenance.made if index.provenance else None,
            tiling=tiling_of(index) | (earlier.tiling if earlier else {}),
            options=stored,
            used=earlier.used if earlier else None,
            software=SOFTWARE,
        )
        if earlier and (difference := _difference(earlier, recipe, encoder)):
            raise SetupError(f"{folder} was made with {difference}; give another --name, or delete it")
        return cls(folder, options, recipe, encoder, index, is_new=not earlier)

    def with_record(self, used: EncoderRecord) -> Self:
        """Return this set with the record of its running encoder. Raise if its bags were made otherwise."""
        if self.recipe.used and (difference := self.recipe.used.difference(used)):
            raise SetupError(f"{self.folder} was made with {difference}; give another --name, or delete it")
        if self.recipe.used and (earlier := self.recipe.used.precision) != used.precision:
            raise SetupError(
                f"{self.folder} was begun in {earlier}, not {used.precision}; "
                f"give --precision {earlier}, or another --name"
            )
        return replace(self, recipe=self.recipe.replace(used=used))

    @property
    def frozen_index(self) -> str | None:
        """The name of the set's index, or None if that is DEST/tiles.parquet."""
        return Path(self.recipe.index).stem if self.recipe.index.startswith("tiles/") else None

    @property
    def options_in_force(self) -> str:
        shown = self.options.model_dump(include=set(FeatureOptions.model_fields))
        return as_command_line(shown | {"name": self.folder.name, "index": self.frozen_index})


def feature_set_name(options: FeatureOptions) -> str:
    """Return --name, or else the encoder's name followed by any index, pixels or layout that is unusual."""
    if options.name:
        return options.name
    if not options.encoder:
        raise SetupError("give --encoder, or the --name of features that were made before")
    unusual = [v for v in (options.index, options.pixels, options.layout) if v and v not in _DEFAULTS]
    short = re.sub(r"[^\w.-]+", "-", find_encoder(options.encoder, options.weights).short_name).strip(".-")[
        :60
    ]
    return "-".join([short or "encoder", *unusual])


def _remembered(recipe: FeatureRecipe | None) -> dict[str, Any]:
    """Return the options that a folder was last made with."""
    if not recipe:
        return {}
    options = recipe.model_dump(include={"encoder", "pixels", "layout"}) | recipe.options
    return {name: value for name, value in options.items() if name in _REMEMBERED}


def _from_anywhere(encoder: str) -> str:
    """Return an --encoder value with its folder or Python file, if it names one, as an absolute path."""
    if (folder := Path(encoder).expanduser()).is_dir():
        return str(folder.resolve())
    module, _, function = encoder.rpartition(":")
    file = Path(module if module.endswith(".py") else f"{module}.py").expanduser()
    return f"{file.resolve()}:{function}" if module and file.is_file() else encoder


def _choose_index(root: Location, options: FeatureOptions, earlier: FeatureRecipe | None) -> Location:
    """Return the file of a feature set's tile index.

    In order of preference, that is --index, the index that the set was made from, a frozen index with the
    set's name, or tiles.parquet.
    """
    if options.index is not None:
        return index_file(root, options.index or None)
    if earlier:
        return root / earlier.index
    return same_name if (same_name := index_file(root, options.name)).entry() else index_file(root)


def _difference(earlier: FeatureRecipe, now: FeatureRecipe, encoder: Encoder) -> str | None:
    """Describe a difference between two recipes that forbids sharing a folder, or return None."""
    # The names are not compared, because the same weights may have moved to another folder.
    if earlier.revision != now.revision:
        return f"{earlier.encoder} at revision {earlier.revision}, not {now.encoder} at {now.revision}"
    for field in ("pixels", "layout"):
        if getattr(earlier, field) != getattr(now, field):
            return f"the {field} {getattr(earlier, field)}, not {getattr(now, field)}"
    return other_use_of_weights(encoder, earlier.encoder, earlier.used)
