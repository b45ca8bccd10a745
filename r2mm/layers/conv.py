"""The paper's group convolutions. None has a bias. Widths count fields.

With Δ = 0, each commutes with ``fields.turn`` at stride 1, and at any stride if its group is ``centered``.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.layers.fields import RELAXED, Group
from r2mm.layers.filters import FilterRotation
from r2mm.layers.kernels.routes import pointwise_conv, separable_conv, spatial_conv

torch.fx.wrap("pointwise_conv")
torch.fx.wrap("separable_conv")
torch.fx.wrap("spatial_conv")


def _new_weight(*shape: int) -> nn.Parameter:
    bound = 1 / math.sqrt(math.prod(shape[1:]))  # nn.Conv2d's default
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class SpatialGConv(nn.Module):
    """A convolution whose filter for each orientation is a relaxed rotation of one weight."""

    def __init__(self, shape: tuple[int, ...], stride: int, group: Group, groups: int = 1) -> None:
        super().__init__()
        self.weight = _new_weight(*shape)
        self.rotate = FilterRotation(shape[-1], group)
        self.stride, self.groups, self.order = stride, groups, group.order
        self.centered = group.centered

    def set_stride(self, stride: int) -> None:
        self.stride = stride

    def filter(self) -> Tensor:
        """The filter of the plain convolution that this layer equals."""
        return self.rotate(self.weight).flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return spatial_conv(x, self.filter(), self.stride, self.centered, self.groups)


class LiftingGConv(SpatialGConv):
    """Equation 10: from plain channels to fields."""

    def __init__(
        self, in_channels: int, out_fields: int, kernel_size: int = 3, stride: int = 1, group: Group = RELAXED
    ) -> None:
        super().__init__((out_fields, in_channels, kernel_size, kernel_size), stride, group)


class DepthwiseGConv(SpatialGConv):
    """Equation 8: orientation ``i`` of each field is filtered by its relaxed filter ``i``."""

    def __init__(self, fields: int, kernel_size: int = 3, stride: int = 1, group: Group = RELAXED) -> None:
        super().__init__((fields, 1, kernel_size, kernel_size), stride, group, groups=fields * group.order)


class FullGConv(SpatialGConv):
    """A group convolution that is not separable: every input field and orientation has its own filter."""

    def __init__(
        self, in_fields: int, out_fields: int, kernel_size: int = 3, stride: int = 1, group: Group = RELAXED
    ) -> None:
        super().__init__((out_fields, group.order, in_fields, kernel_size, kernel_size), stride, group)

    def filter(self) -> Tensor:
        if self.order == 1:
            return self.weight.flatten(1, 2)
        turned = self.rotate(self.weight)
        return torch.cat([turned[i].roll(i, 1) for i in range(self.order)]).flatten(1, 2)


class PointwiseGConv(nn.Module):
    """Equation 7: output orientation ``i`` uses the weight rolled by ``i`` along its orientations."""

    rolls: Tensor

    def __init__(self, in_fields: int, out_fields: int, group: Group = RELAXED) -> None:
        super().__init__()
        self.weight = _new_weight(out_fields, in_fields, group.order)
        rolls = torch.stack([torch.eye(group.order).roll(i, 0) for i in range(group.order)])
        self.register_buffer("rolls", rolls, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return pointwise_conv(x, self.weight, self.rolls)


class R2GConv(nn.Module):
    """Equation 9: pointwise, then depthwise, which takes the stride."""

    def __init__(
        self, in_fields: int, out_fields: int, kernel_size: int = 3, stride: int = 1, group: Group = RELAXED
    ) -> None:
        super().__init__()
        self.pointwise = PointwiseGConv(in_fields, out_fields, group)
        self.depthwise = DepthwiseGConv(out_fields, kernel_size, stride, group)

    def forward(self, x: Tensor) -> Tensor:
        return separable_conv(
            x,
            self.pointwise.weight,
            self.pointwise.rolls,
            self.depthwise.filter(),
            self.depthwise.stride,
            self.depthwise.centered,
        )


class R2GUp(nn.Module):
    """Double the resolution: pointwise, then a transposed depthwise 2×2 of stride 2."""

    def __init__(self, in_fields: int, out_fields: int, group: Group = RELAXED) -> None:
        super().__init__()
        self.pointwise = PointwiseGConv(in_fields, out_fields, group)
        self.depthwise = DepthwiseGConv(out_fields, 2, group=group)

    def forward(self, x: Tensor) -> Tensor:
        taps = self.depthwise.filter()
        return F.conv_transpose2d(self.pointwise(x), taps, stride=2, groups=self.depthwise.groups)
