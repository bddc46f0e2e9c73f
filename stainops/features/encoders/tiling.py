"""The check that a preset gets tiles of the size and scale that it was made for."""

import shlex
from collections.abc import Collection

from stainops.errors import SetupError
from stainops.features.encoders.finding import Encoder
from stainops.features.encoders.options import EncoderOptions
from stainops.models import as_command_line
from stainops.notices import notify
from stainops.tiles.index import IndexReader

_TOLERANCE = 0.1  # The makers mean an objective, and scanners at 20x give from 0.45 to 0.55 µm a pixel.


def require_suitable_index(encoder: Encoder, index: IndexReader, dest: str, options: EncoderOptions) -> None:
    """Apply `require_tiling` to the tiles of an index.

    Patches cannot be cut again, and the makers resize patches of any scale too, so they only get a notice.
    """
    if not encoder.preset or not (rows := index.distinct(["size", "mpp"])):
        return
    is_frozen = bool(index.provenance and index.provenance.options.name)
    any_tiles, scales = options.any_tiles or index.is_of_patches(), [row["mpp"] for row in rows]
    require_tiling(encoder, rows[0]["size"], scales, dest=dest, is_frozen=is_frozen, any_tiles=any_tiles)


def require_tiling(
    encoder: Encoder,
    size: int,
    mpp: float | Collection[float | None] | None,
    *,
    dest: str = "DEST",
    is_frozen: bool = False,
    any_tiles: bool = False,
) -> None:
    """Raise if the encoder is a preset for other tiles, and name the command that cuts the right ones.

    Args:
        encoder: The encoder. Only a preset states its tiles, so any other passes.
        size: The side of a tile in pixels.
        mpp: The tiles' µm per pixel, or that of each slide's. An unknown one gets a notice.
        dest: The dataset, to name in the command.
        is_frozen: Whether the index is frozen, so that the command must make another.
        any_tiles: Give a notice instead of the error.
    """
    if not (preset := encoder.preset):
        return
    scales = list(mpp) if isinstance(mpp, Collection) else [mpp]
    known = sorted(scale for scale in scales if scale)
    suited = [meant for meant in preset.scales if all(abs(s / meant - 1) <= _TOLERANCE for s in known)]
    wanted = f"{preset.name} is made for tiles of {_either(preset.sizes)} px"
    wanted += f" at {_either(preset.scales)} µm a pixel" if preset.scales else ""
    if preset.scales and len(known) < len(scales):
        notify(f"{wanted}, and some are of unknown scale; give their mpp in the table of `stainops run`")
    if size in preset.sizes and (suited or not preset.scales):
        return
    ends = dict.fromkeys(f"{scale:.2g}" for scale in known[:1] + known[-1:])
    mismatch = f"{wanted}, and the index has {size} px" + (f" at {' to '.join(ends)}" if ends else "")
    if any_tiles:
        notify(mismatch)
        return
    # `tiles --mpp` fails on a slide of unknown scale, so it is not advised when no scale is known.
    scale = (suited or preset.scales)[0] if known and preset.scales else None
    command = f"stainops tiles {shlex.quote(dest)} {as_command_line({'size': preset.sizes[0], 'mpp': scale})}"
    named = f"--name {preset.name}"
    if is_frozen:
        cure = f"run `{command} {named}` and give --index {preset.name}"
    else:
        cure = f"run `{command}` (to keep the present index, add `{named}`, and give --index {preset.name})"
    raise SetupError(f"{mismatch}; {cure}, or give --any-tiles to use these tiles anyway")


def _either(values: Collection[float]) -> str:
    *first, last = (f"{value:g}" for value in sorted(values))
    return f"{', '.join(first)} or {last}" if first else last
