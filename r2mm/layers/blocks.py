"""The paper's blocks (its Figure 4). Widths count fields."""

import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.layers.conv import DepthwiseGConv, LiftingGConv, PointwiseGConv, R2GConv
from r2mm.layers.fields import RELAXED, GConcat, Group, Split
from r2mm.layers.norm import NormAct


class ConvNormAct(nn.Module):
    """A convolution that gives ``fields`` fields, their norm, and SiLU."""

    def __init__(self, conv: nn.Module, fields: int, order: int = 1) -> None:
        super().__init__()
        self.conv = conv
        self.norm = NormAct(fields, order)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class R2Lifting(ConvNormAct):
    def __init__(
        self, in_channels: int, out_fields: int, stride: int = 2, group: Group = RELAXED, kernel_size: int = 3
    ) -> None:
        super().__init__(LiftingGConv(in_channels, out_fields, kernel_size, stride, group), out_fields, group.order)


class R2GCBA3x3(ConvNormAct):
    def __init__(self, in_fields: int, out_fields: int, stride: int = 1, group: Group = RELAXED) -> None:
        super().__init__(R2GConv(in_fields, out_fields, 3, stride, group), out_fields, group.order)


class LightDown(ConvNormAct):
    """An ``R2GCBA3x3`` whose depthwise filter comes first, so that the pointwise one runs on the smaller map."""

    def __init__(self, in_fields: int, out_fields: int, stride: int = 2, group: Group = RELAXED) -> None:
        conv = nn.Sequential(DepthwiseGConv(in_fields, 3, stride, group), PointwiseGConv(in_fields, out_fields, group))
        super().__init__(conv, out_fields, group.order)


class R2GCBA1x1(ConvNormAct):
    def __init__(self, in_fields: int, out_fields: int, group: Group = RELAXED) -> None:
        super().__init__(PointwiseGConv(in_fields, out_fields, group), out_fields, group.order)


class TransferBlock(R2GCBA3x3):
    """Leave the group: the orientations of the output count as ``out_channels`` plain channels."""

    def __init__(self, in_fields: int, out_channels: int, group: Group = RELAXED) -> None:
        super().__init__(in_fields, out_channels // group.order, group=group)


class Residual(nn.Sequential):
    """Layers in a row, plus their input."""

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for layer in self:
            y = layer(y)
        return x + y


class SplitBlock(nn.Module):
    """Expand, split into chunks, run branches over them, concatenate and merge.

    ``in_fields`` may be a pair of widths: the block then takes two maps and concatenates them first.
    """

    def __init__(
        self, in_fields: tuple[int, ...], out_fields: int, hidden: int, chunks: int, outputs: int, group: Group
    ) -> None:
        super().__init__()
        self.in_fields, self.hidden = in_fields, hidden
        self.join = GConcat(group.order)
        self.expand = R2GCBA1x1(sum(in_fields), chunks * hidden, group)
        self.split = Split(chunks, group.order)
        self.bottlenecks = nn.ModuleList()
        self.concat = GConcat(group.order)
        self.merge = R2GCBA1x1(outputs * hidden, out_fields, group)

    def branches(self, chunks: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if skip is None and len(self.in_fields) > 1:
            raise ValueError("this block takes two maps")
        chunks = self.split(self.expand(self.join([x] if skip is None else [x, skip])))
        return self.merge(self.concat(self.branches(chunks)))


class R2NetBlock(SplitBlock):
    """The first chunk passes through; each later one, plus the output before it, has its own Bottleneck."""

    def __init__(
        self, in_fields: int | tuple[int, int], out_fields: int, depth: int = 1, group: Group = RELAXED
    ) -> None:
        hidden = out_fields // max(2, depth)
        inputs = (in_fields,) if isinstance(in_fields, int) else in_fields
        super().__init__(inputs, out_fields, hidden, depth + 1, depth + 1, group)
        self.bottlenecks.extend(
            Residual(R2GCBA3x3(hidden, hidden // 2, group=group), R2GCBA3x3(hidden // 2, hidden, group=group))
            for _ in range(depth)
        )

    def branches(self, chunks: list[Tensor]) -> list[Tensor]:
        outputs = [chunks[0]]
        for i, bottleneck in enumerate(self.bottlenecks):
            outputs.append(bottleneck(chunks[i + 1] + outputs[-1]))
        return outputs


def max_pool(x: Tensor, window: int) -> Tensor:
    """A square max pool of stride 1, as a column and a row: far fewer comparisons."""
    x = F.max_pool2d(x, [window, 1], [1, 1], [window // 2, 0])
    return F.max_pool2d(x, [1, window], [1, 1], [0, window // 2])


class GSPPF(nn.Module):
    """Max-pool the four quarters of the fields over windows of 1, 5, 9 and 13, and mix them."""

    def __init__(self, fields: int, group: Group = RELAXED) -> None:
        super().__init__()
        self.split = Split(4, group.order)
        self.concat = GConcat(group.order)
        self.merge = R2GCBA1x1(fields, fields, group)

    def forward(self, x: Tensor) -> Tensor:
        a, b, c, d = self.split(x)
        return self.merge(self.concat([a, max_pool(b, 5), max_pool(c, 9), max_pool(d, 13)]))
