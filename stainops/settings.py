"""Every setting, declared once for the CLI, the flows and dataset.json."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from stainops.models import Options, Texts

LEDGER_FOLDER = "ledger"  # A listing also knows a dataset inside SOURCE by this name.
FINEST_MPP, COARSEST_MPP = 0.05, 64.0  # of any slide, image or tile

Method = Literal[
    "sg-l1", "sg-log", "sar", "tv", "scan", "macenko", "vahadane", "nmf", "ica", "acd", "ruifrok"
]
Match = Literal["structures", "p99", "reinhard"]
Region = Literal["largest", "joint"]
Output = Literal["concentrations", "normalized", "tiff"]


def _as_outputs(value: Any) -> Any:
    names = [name.strip().lower() for name in value.split(",")] if isinstance(value, str) else value
    if list(names) == ["none"]:
        return ()
    if any(name not in get_args(Output) for name in names):
        raise ValueError("give any of concentrations, normalized and tiff, with commas between, or none")
    return tuple(sorted(set(names)))


Outputs = Annotated[tuple[Output, ...], BeforeValidator(_as_outputs)]


class Fitting(Options):
    """How a slide's profile is estimated."""

    method: Method = Field("sg-l1", description="How stain vectors are estimated.")
    region: Region = Field(
        "joint", description="Fit on the largest region of tissue, or jointly across patches."
    )
    prior: str = Field("scan", description="The Bayesian methods' prior: scan, ruifrok, or a profile JSON.")
    p: float = Field(1, gt=0, le=1, description="The exponent of sg-l1's penalty; lower is sparser.")
    residual: bool = Field(False, description="Also store a residual channel.")
    seed: int = Field(0, ge=0, description="Seeds the sampling of patches.")

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        for name in ignored_by(self.method):
            if getattr(self, name) != Fitting.model_fields[name].default:
                raise ValueError(f"--{name} means nothing to --method {self.method}; leave it out")
        return self


def ignored_by(method: str) -> list[str]:
    """The settings that a method has no use for."""
    users = {"p": ("sg-l1",), "prior": ("sg-l1", "sg-log", "sar", "tv")}
    return [name for name, methods in users.items() if method not in methods]


class _Target(Fitting):
    reference: str | None = Field(
        None, description='A slide, an image, a profile JSON, or "cohort". Default: a built-in profile.'
    )
    mpp: float | None = Field(
        None,
        ge=FINEST_MPP,
        le=COARSEST_MPP,
        description="Output resolution in µm per pixel. Default: as scanned.",
    )


class Recipe(_Target):
    """Everything that decides the pixels written. Only its outputs may change in a dataset's life."""

    match: Match = "structures"
    outputs: Outputs = ("concentrations", "normalized")


class Computing(Options):
    """Where the work is done."""

    engine: Literal["ray", "inline"] = Field("ray", description="inline runs in this process, with no Ray.")
    address: str | None = Field(None, description="An existing Ray cluster. Default: an embedded one.")
    workers: int | None = Field(None, ge=1, description="CPUs to use. Default: all.")
    task_timeout: float = Field(600, gt=0, description="Seconds before a silent worker counts as hung.")


class Settings(Computing, _Target):
    """What a run is asked to do."""

    match: Match | None = Field(
        None, description="How colours are matched to the reference. Default: DEST's own, or structures."
    )
    outputs: Outputs | None = Field(
        None,
        description="Any of concentrations,normalized,tiff; or none. Default: DEST's own, or the first two.",
    )
    delete_outputs: bool = Field(False, description="Delete the stored pixels that --outputs leaves out.")
    centre_from: str | None = Field(
        None,
        description="folder, tcga, or a regex with a centre group. Default: the first folder under SOURCE, "
        "but for GDC downloads and Camelyon17.",
    )
    table: Texts = Field((), description="A cohort or clinical table. May be repeated.")
    patches: str | None = Field(
        None,
        title="TABLE",
        description="SOURCE holds pre-cut patches: a table with the columns patch and slide.",
    )
    small_slides: bool = Field(
        False, description="Each image of 512 px or less is a slide, not a patch. DEST remembers this."
    )
    accept: Texts = Field((), description="Overrule the rejection of slides whose ID fits this glob.")
    moved_from: str | None = Field(None, description="Where the archive at SOURCE used to be.")

    @model_validator(mode="after")
    def _refuse_what_patches_cannot_have(self) -> Self:
        cures = {
            "--mpp": (self.mpp, "`stainops tiles --size` resizes them"),
            "--outputs tiff": ("tiff" in (self.outputs or ()), "`stainops export` writes them as files"),
            "--region largest": (self.region == "largest", "they are always fitted jointly"),
            "--small-slides": (self.small_slides, "give one of the two"),
        }
        for option, (is_given, cure) in cures.items():
            if self.patches and is_given:
                raise ValueError(f"{option} does not go with --patches; {cure}")
        return self

    def recipe(self, earlier: Recipe | None = None) -> Recipe:
        """`earlier` is the dataset's, which gives the match and the outputs unless these settings do."""
        kept = earlier.model_dump(include={"match", "outputs"}) if earlier else {}
        return Recipe(**kept | self.model_dump(include=set(Recipe.model_fields), exclude_none=True))
