"""Relaxed rotation-equivariant filters: Algorithm 1 of the SBDet paper."""

import math

import torch
from torch import Tensor, nn

from r2mm.layers.fields import Group


def rotation_matrices(order: int) -> Tensor:
    """Equation 3: the ``(order, 2, 2)`` rotations of the cyclic group."""
    angles = torch.arange(order, dtype=torch.float64) * (2 * math.pi / order)
    cos, sin = angles.cos().round(decimals=12), angles.sin().round(decimals=12)
    return torch.stack([cos, -sin, sin, cos], 1).view(order, 2, 2).float()


def resampling_matrices(transforms: Tensor, taps: Tensor) -> Tensor:
    """Equation 6: bilinear resampling of a filter through each transform, with zeros outside.

    Args:
        transforms: ``(order, 2, 2)``.
        taps: ``(k,)`` positions along one axis of the filter, counted from its centre.

    Returns:
        ``(order, k * k, k * k)``: the share that each new tap (row) takes of each old one (column).
    """
    along_x, along_y = transforms[:, :, None, None, None].unbind(5)
    sources = along_x * taps[:, None] + along_y * taps[:, None, None]
    overlap = 1 - (sources - taps).abs()
    # Unlike relu, maximum splits the gradient at a tie, which lets Δ leave zero.
    share_x, share_y = torch.maximum(overlap, overlap.new_zeros([1])).unbind(1)
    return (share_y[..., :, None] * share_x[..., None, :]).flatten(3).flatten(1, 2)


def full_precision_matmul(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b``, whatever autocast says."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a bare test)
        if not a.is_meta:
            with torch.autocast(a.device.type, enabled=False):
                return a @ b
    return a @ b


def resample(weight: Tensor, matrices: Tensor) -> Tensor:
    """Turn filters ``(..., k, k)`` into ``(order, ..., k, k)``."""
    taps = weight.reshape(1, -1, matrices.shape[2])
    return full_precision_matmul(taps, matrices.transpose(1, 2)).view([-1] + list(weight.shape))  # noqa: RUF005


torch.fx.wrap("resample")


class Perturbation(nn.Module):
    """Equation 5: add the learnable Δ to the rotation matrices.

    Δ is named ``bias`` so that optimisers which gather parameters by name train it, without weight decay.
    """

    def __init__(self, order: int, sigma: float) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(order, 2, 2) * sigma)

    def forward(self, rotations: Tensor) -> Tensor:
        return rotations + self.bias


class FilterRotation(nn.Module):
    """Algorithm 1: one copy of a square filter per orientation. At Δ = 0, copy ``i`` is turned ``i`` steps."""

    rotations: Tensor
    taps: Tensor
    fixed_matrices: Tensor

    def __init__(self, kernel_size: int, group: Group) -> None:
        super().__init__()
        self.delta = Perturbation(group.order, group.sigma) if group.equivariance == "relaxed" else None
        rotations, taps = rotation_matrices(group.order), torch.arange(kernel_size) - (kernel_size - 1) / 2
        self.register_buffer("rotations", rotations, persistent=False)
        self.register_buffer("taps", taps, persistent=False)
        self.register_buffer("fixed_matrices", resampling_matrices(rotations, taps), persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        if self.delta is None:
            return resample(weight, self.fixed_matrices)
        return resample(weight, resampling_matrices(self.delta(self.rotations), self.taps))
