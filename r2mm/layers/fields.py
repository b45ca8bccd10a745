"""The layout of feature maps on a rotation group.

A map of ``c`` fields with ``order`` orientations is a plain ``(N, order * c, H, W)`` tensor whose channel
``i * c + f`` is orientation ``i`` of field ``f``. Its memory is channels-last, so ``(N, H, W, order, c)``.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from r2mm.errors import UserError


@dataclass(frozen=True)
class Group:
    """The rotations that a layer follows, and how closely.

    Attributes:
        equivariance: ``'relaxed'`` learns a perturbation Δ of each rotation, ``'strict'`` has none, and
            ``'none'`` gives plain convolutions.
        centered: Sample strided layers about the map's centre, so that they commute with a turn at any size.
        sigma: The standard deviation that Δ is drawn with.
        group_order: The number of rotations.
    """

    equivariance: str = "relaxed"
    centered: bool = False
    sigma: float = 0.1
    group_order: int = 4

    def __post_init__(self) -> None:
        if self.equivariance not in ("relaxed", "strict", "none"):
            raise UserError(f"equivariance must be 'relaxed', 'strict' or 'none', not {self.equivariance!r}")
        if self.group_order not in (2, 4, 8):
            raise UserError(f"group_order must be 2, 4 or 8, not {self.group_order!r}")
        if self.sigma < 0:
            raise UserError(f"sigma is a standard deviation and cannot be {self.sigma}")

    @property
    def order(self) -> int:
        """The orientations per field."""
        return 1 if self.equivariance == "none" else self.group_order

    @property
    def exact(self) -> bool:
        """Whether its layers commute with quarter turns at any size, on the four orientations that exact heads read."""
        return (self.equivariance, self.centered, self.order) == ("strict", True, 4)


RELAXED = Group()
EXACT = Group("strict", centered=True)
PLAIN = Group("none")


def to_fields(x: Tensor, order: int) -> Tensor:
    """View ``(N, order * c, H, W)`` as ``(N, H, W, order, c)``."""
    return x.permute(0, 2, 3, 1).reshape(x.shape[0], x.shape[2], x.shape[3], order, -1)


def from_fields(x: Tensor) -> Tensor:
    """View ``(N, H, W, order, c)`` as ``(N, order * c, H, W)``."""
    return x.flatten(3).permute(0, 3, 1, 2)


def turn(x: Tensor, quarters: int, order: int = 1) -> Tensor:
    """Act on a map with counter-clockwise quarter turns: the pixels turn and the orientations roll.

    An equivariant layer commutes with this. Images and plain maps have ``order=1``.
    """
    rolled = to_fields(x, order).roll(quarters * order // 4, 3)
    return from_fields(rolled).rot90(quarters, (2, 3))


class Split(nn.Module):
    """Split the fields into equal chunks."""

    def __init__(self, chunks: int, order: int) -> None:
        super().__init__()
        self.chunks, self.order = chunks, order

    def forward(self, x: Tensor) -> list[Tensor]:
        parts = to_fields(x, self.order).chunk(self.chunks, 4)
        return [from_fields(parts[i]) for i in range(self.chunks)]


class GConcat(nn.Module):
    """Concatenate the fields of several maps."""

    def __init__(self, order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, maps: list[Tensor]) -> Tensor:
        if len(maps) == 1:
            return maps[0]
        if self.order == 1:
            return torch.cat(maps, 1)
        return from_fields(torch.cat([to_fields(x, self.order) for x in maps], 4))


class OrientationPool(nn.Module):
    """Average each field over its orientations. The result only turns with the image; nothing rolls."""

    def __init__(self, order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return to_fields(x, self.order).mean(3).permute(0, 3, 1, 2)
