"""SBDet as the paper writes it: the oracle for the tests and the baseline for the benchmarks.

Tensors are ``(N, fields, 4, H, W)``, norms are ``BatchNorm3d``, and Algorithm 1 runs through ``affine_grid``
and ``grid_sample`` on every call. It shares no code with r2mm. Keep it plain; do not make it faster.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {  # widths of rows 0, 1, 3, 5, 7 and 21; depths of rows 2, 4, 6, 8 and of the neck
    "n": ((16, 32, 64, 128, 128, 256), (1, 2, 2, 1, 1)),
    "s": ((32, 64, 128, 256, 256, 512), (1, 2, 2, 1, 1)),
    "m": ((48, 96, 192, 384, 384, 576), (2, 4, 4, 2, 2)),
}


def algorithm_1(weight: Tensor, delta: Tensor) -> Tensor:
    """``(c_out, c_in, k, k)`` to ``(c_out, 4, c_in, k, k)``."""
    filters = []
    for i in range(4):
        cos, sin = math.cos(math.pi * i / 2), math.sin(math.pi * i / 2)
        affine = F.pad(weight.new_tensor([[cos, -sin], [sin, cos]]) + delta[i], (0, 1))
        grid = F.affine_grid(affine.repeat(len(weight), 1, 1), list(weight.shape), align_corners=False)
        filters.append(F.grid_sample(weight, grid.to(weight.dtype), align_corners=False))
    return torch.stack(filters, 1)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5)))


class Spatial(nn.Module):
    def __init__(self, c_out: int, c_in: int, k: int, stride: int) -> None:
        super().__init__()
        self.weight, self.stride = parameter(c_out, c_in, k, k), stride
        self.delta = nn.Parameter(0.1 * torch.randn(4, 2, 2))

    def filters(self) -> Tensor:
        return algorithm_1(self.weight, self.delta).flatten(0, 1)


class Lifting(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filters(), None, self.stride, 1).unflatten(1, (-1, 4))


class Depthwise(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1, 2)
        return F.conv2d(x, self.filters(), None, self.stride, 1, groups=x.shape[1]).unflatten(1, (-1, 4))


class TransposedDepthwise(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1, 2)
        return F.conv_transpose2d(x, self.filters(), None, self.stride, groups=x.shape[1]).unflatten(1, (-1, 4))


class Pointwise(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.weight = parameter(c_out, c_in, 4)

    def forward(self, x: Tensor) -> Tensor:
        filters = torch.stack([self.weight.roll(i, 2) for i in range(4)], 1)
        return F.conv2d(x.flatten(1, 2), filters.flatten(2).flatten(0, 1)[..., None, None]).unflatten(1, (-1, 4))


def norm_act(c: int) -> list[nn.Module]:
    return [nn.BatchNorm3d(c, eps=1e-3, momentum=0.03), nn.SiLU()]


def cba3x3(c_in: int, c_out: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(Pointwise(c_in, c_out), Depthwise(c_out, 1, 3, stride), *norm_act(c_out))


def cba1x1(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(Pointwise(c_in, c_out), *norm_act(c_out))


def up(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(Pointwise(c_in, c_out), TransposedDepthwise(c_out, 1, 2, 2))


class Block(nn.Module):
    def __init__(self, c_in: int, c_out: int, depth: int) -> None:
        super().__init__()
        h = c_out // max(2, depth)
        self.first = cba1x1(c_in, (depth + 1) * h)
        self.bottlenecks = nn.ModuleList(nn.Sequential(cba3x3(h, h // 2), cba3x3(h // 2, h)) for _ in range(depth))
        self.last = cba1x1((depth + 1) * h, c_out)

    def forward(self, x: Tensor) -> Tensor:
        y = list(self.first(x).chunk(len(self.bottlenecks) + 1, 1))
        for i, bottleneck in enumerate(self.bottlenecks, 1):
            total = y[i] + y[i - 1]
            y[i] = total + bottleneck(total)
        return self.last(torch.cat(y, 1))


class GSPPF(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.last = cba1x1(c, c)

    def forward(self, x: Tensor) -> Tensor:
        quarters = zip(x.chunk(4, 1), (1, 5, 9, 13), strict=True)
        pooled = [F.max_pool2d(q.flatten(1, 2), k, 1, k // 2).unflatten(1, (-1, 4)) for q, k in quarters]
        return self.last(torch.cat(pooled, 1))


def tower(c_in: int, c: int, c_out: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before in (c_in, c):
        layers += [nn.Conv2d(before, c, 3, 1, 1, bias=False), nn.BatchNorm2d(c, 1e-3, 0.03), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(c, c_out, 1))


def backbone_rows(size: str) -> list[nn.Module]:
    widths, depths = SIZES[size]
    rows: list[nn.Module] = [nn.Sequential(Lifting(widths[0], 3, 3, 2), *norm_act(widths[0]))]
    for i in range(4):
        rows += [cba3x3(widths[i], widths[i + 1], 2), Block(widths[i + 1], widths[i + 1], depths[i])]
    return rows


class SBDet(nn.Module):
    """``rows[i]`` is row ``i`` of Table 7."""

    def __init__(self, size: str = "n", classes: int = 80) -> None:
        super().__init__()
        (_, _, c3, c4, c5, c6), (*_, d) = SIZES[size]
        concat = nn.Identity
        rows = [*backbone_rows(size), GSPPF(c5)]
        rows += [up(c5, c3), concat(), Block(c3 + c4, c4, d), up(c4, c3), concat(), Block(2 * c3, c3, d)]
        rows += [cba3x3(c3, c3, 2), concat(), Block(c3 + c4, c4, d)]
        rows += [cba3x3(c4, c4, 2), concat(), Block(c4 + c5, c6, d)]
        self.rows = nn.ModuleList([*rows, *(cba3x3(c, c // 4) for c in (c3, c4, c6))])
        self.box = nn.ModuleList(tower(c, max(64, c3 // 4), 64) for c in (c3, c4, c6))
        self.cls = nn.ModuleList(tower(c, max(c3, min(classes, 100)), classes) for c in (c3, c4, c6))

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        joins, kept = {11: 6, 14: 4, 17: 12, 20: 9}, {}
        for i, row in enumerate(self.rows[:22]):
            x = torch.cat([x, kept[joins[i]]], 1) if i in joins else row(x)
            if i in (4, 6, 9, 12, 15, 18, 21):
                kept[i] = x
        # The order in which orientations become plain channels is free; this is r2mm's.
        maps = [self.rows[22 + i](kept[row]).transpose(1, 2).flatten(1, 2) for i, row in enumerate((15, 18, 21))]
        return [t(x) for t, x in zip(self.cls, maps, strict=True)], [t(x) for t, x in zip(self.box, maps, strict=True)]


def r2net_classifier(size: str = "n", classes: int = 1000) -> nn.Module:
    c = SIZES[size][0][4]
    head = [nn.Conv2d(c, 1280, 1, bias=False), nn.BatchNorm2d(1280, 1e-3, 0.03), nn.SiLU()]
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, classes)]
    return nn.Sequential(*backbone_rows(size), cba3x3(c, c // 4), nn.Flatten(1, 2), *head, *pool)
