"""The settings of a run, declared once for the command line, the Prefect flows and dataset.json.

`Settings` is what a user asks for, and `Recipe` is the part of it that a dataset stores. A field's
description is its command-line help.
"""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stainops.models import Options, Texts

REFERENCES = ("classic", "deep", "pale")  # the built-in references, which are in stains/references/
DEFAULT_REFERENCE = "classic"
BUILT_IN = "built-in"  # another name for the default reference
LEDGER_FOLDER = "ledger"  # The listing of SOURCE also recognises a nested dataset by this folder.
FINEST_MPP, COARSEST_MPP = 0.05, 64.0  # the allowed µm per pixel of any slide, image or tile

# These repeat the names in `stains.methods.estimators`, so that the command line can start without Numba.
Method = Literal[
    "sg-l1", "sg-log", "sar", "tv", "scan", "macenko", "vahadane", "nmf", "ica", "acd", "ruifrok"
]
Match = Literal["tones", "structures", "p99", "reinhard"]
Region = Literal["largest", "joint"]
Output = Literal["concentrations", "normalized", "tiff"]
_ROLES = ("slide", "patient", "centre", "label", "mpp", "stain", "split", "patch", "other")


def _parse_outputs(value: Any) -> Any:
    """Return sorted, distinct output names from a list, a comma-separated string, or "none"."""
    names = [name.strip().lower() for name in value.split(",")] if isinstance(value, str) else value
    if list(names) == ["none"]:
        return ()
    if any(name not in get_args(Output) for name in names):
        raise ValueError("give any of concentrations, normalized and tiff, with commas between, or none")
    return tuple(sorted(set(names)))


Outputs = Annotated[tuple[Output, ...], BeforeValidator(_parse_outputs)]


def _parse_roles(values: tuple[str, ...]) -> tuple[str, ...]:
    """Return each ROLE=HEADING with its role in the standard spelling, or raise ValueError."""
    roles = []
    for value in values:
        role, is_pair, heading = (part.strip() for part in value.partition("="))
        if not is_pair or (role := role.lower().replace("center", "centre")) not in _ROLES:
            raise ValueError(f"give ROLE=HEADING, where ROLE is one of {', '.join(_ROLES)}; not {value!r}")
        roles.append(f"{role}={heading}")
    return tuple(roles)


ColumnRoles = Annotated[
    Texts,
    BeforeValidator(lambda roles: list(map("=".join, roles.items())) if isinstance(roles, dict) else roles),
    AfterValidator(_parse_roles),
    Field(
        title="ROLE=HEADING",
        description="Say which column of a table is the slide, patient, centre, label, mpp, stain or split, "
        "or has no role (other). May be repeated. Default: as before, or by its values and heading.",
    ),
]
Sheets = Annotated[
    Texts,
    Field(title="NAME", description="The sheet of a workbook to read. May be repeated. Default: as before."),
]


class Fitting(Options):
    """The settings that decide how a slide's profile is estimated."""

    method: Method = Field("sg-l1", description="The method that estimates stain vectors.")
    region: Region = Field(
        "joint", description="Fit on crops from the largest piece of tissue, or jointly from all tissue."
    )
    prior: str = Field("scan", description="The Bayesian methods' prior: scan, ruifrok or a JSON profile.")
    p: float = Field(1, gt=0, le=1, description="The exponent of sg-l1's penalty; lower is sparser.")
    residual: bool = Field(False, description="Also store what the two stains do not explain.")
    seed: int = Field(0, ge=0, description="The random seed for choosing the crops to fit.")

    @model_validator(mode="after")
    def _reject_ignored_settings(self) -> Self:
        for name in settings_ignored_by(self.method):
            if getattr(self, name) != Fitting.model_fields[name].default:
                raise ValueError(f"--{name} means nothing to --method {self.method}; leave it out")
        return self


def settings_ignored_by(method: str) -> list[str]:
    """Return the names of the settings that have no effect on a method."""
    used_by = {"p": ("sg-l1",), "prior": ("sg-l1", "sg-log", "sar", "tv")}
    return [name for name, methods in used_by.items() if method not in methods]


class _FittingAndTarget(Fitting):
    """The fields that `Recipe` and `Settings` share: fitting, the reference and the output resolution."""

    reference: str | None = Field(
        None,
        description=f"The look to normalise to: {', '.join(REFERENCES)}, cohort, or a slide, image or JSON "
        f"profile. Default: as in DEST, or {DEFAULT_REFERENCE}, which is also called {BUILT_IN}.",
    )
    mpp: float | None = Field(
        None,
        ge=FINEST_MPP,
        le=COARSEST_MPP,
        description="Output resolution in µm per pixel. Default: as in DEST, or as scanned.",
    )


class Recipe(_FittingAndTarget):
    """The settings that decide a dataset's pixels. Only `outputs` may change after the first run."""

    match: Match = "tones"
    outputs: Outputs = ("concentrations", "normalized")


class Computing(Options):
    """The settings that decide where tasks run, and with how many CPUs."""

    engine: Literal["ray", "inline"] = Field("ray", description="Run on Ray, or inline in this process.")
    address: str | None = Field(None, description="The Ray cluster to join. Default: start a local one.")
    workers: int | None = Field(None, ge=1, description="The number of CPUs to use. Default: all.")
    task_timeout: float = Field(600, gt=0, description="Seconds after which a task counts as hung.")


class Settings(Computing, _FittingAndTarget):
    """All settings of one run."""

    match: Match | None = Field(
        None, description="How colours are matched to the reference. Default: as in DEST, or tones."
    )
    outputs: Outputs | None = Field(
        None,
        description="What to store: any of concentrations,normalized,tiff, or none. "
        "Default: as in DEST, or the first two.",
    )
    delete_outputs: bool = Field(False, description="Delete the stored pixels that --outputs leaves out.")
    centre_from: str | None = Field(
        None,
        description="How to find a slide's centre: folder, tcga, a regex with a group named centre, or auto, "
        "which is the first folder except in GDC downloads and Camelyon17. Default: as before, or auto.",
    )
    table: Texts = Field((), title="FILE", description="A cohort or clinical table. May be repeated.")
    column: ColumnRoles = ()
    sheet: Sheets = ()
    keep_columns: Texts = Field(
        (),
        title="HEADINGS",
        description="The tables' other columns to copy into DEST: headings or globs with commas between, "
        "or none. Default: as before, or none.",
    )
    patches: str | None = Field(
        None,
        title="TABLE",
        description="Treat SOURCE as pre-cut patches, listed in this table with the columns patch and slide.",
    )
    group_patches: str | None = Field(
        None,
        title="HOW",
        description="Treat SOURCE as pre-cut patches with no table. HOW finds their slides: a regex with a "
        "group named slide, folder if each folder is a slide, or random if nothing tells the slide.",
    )
    small_slides: bool = Field(
        False, description="Treat images of 512 px or less as slides, not patches. Later runs do so too."
    )
    accept: Texts = Field((), title="GLOB", description="Never reject slides whose ID matches this glob.")
    redo: Texts = Field(
        (), title="GLOB", description="Fit and write again the slides whose ID matches this glob."
    )
    like: str | None = Field(
        None,
        title="OTHER",
        description="Start DEST with the options, facts, decisions and splits of this dataset.",
    )
    moved_from: str | None = Field(None, description="The previous path or URL of SOURCE, if it moved.")

    @property
    def has_patches(self) -> bool:
        """Whether SOURCE is to be read as pre-cut patches."""
        return bool(self.patches or self.group_patches)

    @model_validator(mode="after")
    def _reject_conflicts_with_patches(self) -> Self:
        patches = "--patches" if self.patches else "--group-patches"
        conflicts = {
            "--group-patches": (self.patches and self.group_patches, "give one of the two"),
            "--mpp": (self.mpp, "`stainops tiles --size` resizes them"),
            "--outputs tiff": ("tiff" in (self.outputs or ()), "`stainops export` writes them as files"),
            "--region largest": (self.region == "largest", "they are always fitted jointly"),
            "--small-slides": (self.small_slides, "give one of the two"),
        }
        for option, (is_given, advice) in conflicts.items():
            if self.has_patches and is_given:
                raise ValueError(f"{option} does not go with {patches}; {advice}")
        return self

    def recipe(self, earlier: Recipe | None = None) -> Recipe:
        """Return the recipe that these settings ask for. What they leave unset comes from `earlier`."""
        given = self.model_dump(include=set(Recipe.model_fields), exclude_unset=True, exclude_none=True)
        fields = earlier.model_dump() if earlier else {"reference": DEFAULT_REFERENCE}
        for name in settings_ignored_by(given["method"]) if "method" in given else ():
            fields.pop(name, None)
        recipe = Recipe.checked(**fields | given)
        return recipe.replace(reference=DEFAULT_REFERENCE) if recipe.reference == BUILT_IN else recipe
