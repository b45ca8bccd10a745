"""What a detector's parts say about themselves, so that each can follow the one before it."""

from typing import Any, ClassVar

from torch import nn

from r2mm.errors import UserError
from r2mm.layers.fields import Group
from r2mm.structures.bands import MAX_BANDS


class Part(nn.Module):
    """A backbone, a neck or a head. Another library's module may state any of these attributes, or none.

    Attributes:
        out_channels: Of each map that it gives.
        strides: Of those maps, in the input's pixels.
        group: How its maps transform when the image turns.
        exact: Whether it commutes with quarter turns, given maps that do.
        light: Whether the head after it should have light towers.
        replayable: Whether a training step through it can be captured as a CUDA graph.
    """

    BEFORE_OUR_NECK: ClassVar[dict[str, Any]] = {}  # a backbone's defaults there

    out_channels: list[int]
    strides: tuple[int, ...]
    group: Group
    exact: bool
    light: bool = False
    replayable: bool = True

    @classmethod
    def following(cls, before: Any) -> dict[str, Any]:
        """The arguments that suit the maps of ``before``. A config's own take their place."""
        return {}


def stated(part: Any, **attributes: str) -> dict[str, Any]:
    """Arguments from those of ``part``'s attributes that it has."""
    return {argument: getattr(part, name) for argument, name in attributes.items() if hasattr(part, name)}


def fix_norms(part: nn.Module) -> None:
    """mmdet's ``norm_eval``: the norms keep their statistics."""
    for module in part.modules():
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            module.eval()


def check_bands(in_channels: int) -> int:
    if not (isinstance(in_channels, int) and 1 <= in_channels <= MAX_BANDS):
        raise UserError(f"the backbone's in_channels must be from 1 to {MAX_BANDS}, not {in_channels!r}")
    return in_channels
