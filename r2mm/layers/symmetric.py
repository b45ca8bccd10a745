"""Convolutions that commute with turns or flips because their filters are unchanged by them.

This is Lemma 3.1 of Saghinadze, "Constructing Convolutional Neural Networks with 90 Degree Rotational
Equivariance and Invariance", with its variants for flips.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.centering import center_filter

Transform = Callable[[Tensor], Tensor]

_turn = partial(torch.rot90, dims=(-2, -1))
_hflip = partial(torch.flip, dims=(-1,))
_vflip = partial(torch.flip, dims=(-2,))
_GENERATORS: dict[str, list[Transform]] = {
    "rot90": [_turn],
    "hflip": [_hflip],
    "vflip": [_vflip],
    "flips": [_hflip, _vflip],
    "all": [_turn, _hflip],
}


def generators(symmetry: str) -> list[Transform]:
    """The transforms of a tensor's last two axes that generate the symmetry's group."""
    if symmetry not in _GENERATORS:
        raise UserError(f"symmetry must be one of {', '.join(_GENERATORS)}, not {symmetry!r}")
    return _GENERATORS[symmetry]


def orbit_basis(height: int, width: int, symmetry: str) -> Tensor:
    """An orthonormal basis (orbits, height, width) of the symmetric filters, constant on each orbit."""
    labels = torch.arange(height * width, device="cpu").view(height, width)
    for transform in generators(symmetry):
        for _ in range(3):  # no generator's order exceeds 4
            labels = torch.minimum(labels, transform(labels))
    members = (labels == labels.unique()[:, None, None]).double()
    return members / members.sum((1, 2), keepdim=True).sqrt()


class SymmetricConv2d(nn.Conv2d):
    """An `nn.Conv2d` with `layer(g(x)) == g(layer(x))` for each turn or flip `g` in `symmetry`, at any size.

    `symmetry` is 'rot90', 'hflip', 'vflip', 'flips' (both) or 'all'. Strides are centred by `center_filter`.

    `weight` (out, in / groups, orbits, 1) holds the filter's coordinates in `orbit_basis`, so no optimiser
    can break the symmetry. It has the filter's norm, so Kaiming and Xavier initialisation give the usual
    gain, and the filter's rank, so code that rescales a convolution's channels still applies.
    """

    basis: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        symmetry: str = "rot90",
    ) -> None:
        self.symmetry = symmetry
        geometry = (kernel_size, stride, padding, dilation)
        try:
            super().__init__(in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype)  # type: ignore[arg-type]
        except ValueError as error:
            raise UserError(str(error)) from None
        left, right, top, bottom = self._reversed_padding_repeated_twice
        if (left, top) != (right, bottom):
            raise UserError(f"padding='same' pads one side more than the other for a filter of {kernel_size}")
        self.padding: tuple[int, int] = (top, left)
        self._require_square("stride", "padding", "dilation")
        self.set_stride(*self.stride)

    def set_stride(self, rows: int, columns: int | None = None) -> None:
        self.stride: tuple[int, int] = (rows, columns or rows)
        # An axis that the symmetry never reverses needs no centring.
        reversed_axes = (self.symmetry != "hflip", self.symmetry != "vflip")
        self.centered_stride = [s if flag else 1 for s, flag in zip(self.stride, reversed_axes, strict=True)]
        self.remaining_dilation = [1 if s > 1 else d for s, d in zip(self.centered_stride, self.dilation, strict=True)]

    def _require_square(self, *options: str) -> None:
        for option in options if _turn in generators(self.symmetry) else ():
            rows, columns = getattr(self, option)
            if rows != columns:
                raise UserError(
                    f"symmetry {self.symmetry!r} needs the same {option} on both axes, not {(rows, columns)}"
                )

    def reset_parameters(self) -> None:
        self._require_square("kernel_size")
        basis = orbit_basis(self.kernel_size[0], self.kernel_size[1], self.symmetry)
        if not hasattr(self, "basis"):  # nn.Conv2d's constructor has just allocated a full filter
            self.weight = nn.Parameter(self.weight.new_empty(*self.weight.shape[:2], len(basis), 1))
        self.register_buffer("basis", basis.to(self.weight), persistent=False)
        super().reset_parameters()

    def filter(self) -> Tensor:
        """The full filter (out, in / groups, kh, kw), before any centring."""
        return self._expand(self.weight)

    @torch.no_grad()
    def set_filter(self, full_filter: Tensor) -> None:
        """Take the symmetric filter nearest to `full_filter`, which is its mean over each orbit."""
        self.weight.copy_((full_filter.flatten(2) @ self.basis.flatten(1).T).unsqueeze(-1))

    def _expand(self, weight: Tensor) -> Tensor:
        # A gather, as autocast would lower the precision of a product with the basis.
        scale, orbit = self.basis.max(dim=0)
        return weight.index_select(2, orbit.flatten()).squeeze(-1).unflatten(2, self.kernel_size) * scale

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = list(self.padding)
        size = [input.shape[-2], input.shape[-1]]
        weight = center_filter(self._expand(weight), size, self.centered_stride, padding, list(self.dilation))
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = [0, 0]
        return F.conv2d(input, weight, bias, self.stride, padding, self.remaining_dilation, self.groups)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, symmetry={self.symmetry!r}"
