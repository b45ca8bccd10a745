"""The few layers of a fused model that torch lacks. Traced or exported, they are plain operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.layers.centering import center_filter
from r2mm.layers.fields import GConcat, Split
from r2mm.layers.kernels.backends import cpu_kernels_for, is_plain_run
from r2mm.layers.kernels.routes import mix_orientations


class CenteredConv2d(nn.Conv2d):
    """A strided convolution about the map's centre, which depends on whether its sides are odd or even."""

    def forward(self, x: Tensor) -> Tensor:
        geometry: Any = (self.stride, self.padding, self.dilation)
        weight = center_filter(self.weight, list(x.shape[2:]), *geometry)
        return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class PackedConv2d(nn.Conv2d):
    """A frozen convolution on a CPU, whose filter is put into oneDNN's layout once and not at every call."""

    arguments: tuple = ()

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"arguments": ()}  # oneDNN's tensors cannot be copied

    def forward(self, x: Tensor) -> Tensor:
        if not (is_plain_run([x]) and x.stride(1) == 1):
            return super().forward(x)
        if not self.arguments:
            geometry = self.padding, self.stride, self.dilation, self.groups
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, x.shape)
            self.arguments = packed, self.bias, *geometry, "none", [], ""
        return torch.ops.mkldnn._convolution_pointwise.default(x, *self.arguments)


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [branch(x) for branch in self]


class SiLU(nn.SiLU):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            kernels = cpu_kernels_for([x])
            if kernels:
                return kernels.silu_(x)
        return F.silu(x, inplace=True)


class MixOrientations(nn.Module):
    """Into the Fourier basis, or out of it."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)
        self.then_silu = False

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            kernels = cpu_kernels_for([x])
            if kernels:
                return kernels.mix([x], self.matrix, 1, self.then_silu)[0]
        if torch.jit.is_tracing():
            batch, _, height, width = x.shape  # ONNX has no channels-last memory
            x = (self.matrix @ x.reshape(batch, self.matrix.shape[1], -1)).reshape(batch, -1, height, width)
        else:
            x = mix_orientations(x, self.matrix)
        return F.silu(x, inplace=True) if self.then_silu else x


class ConcatAndMix(nn.Module):
    """On a CPU, each map is mixed straight into its place."""

    def __init__(self, concat: GConcat, mix: MixOrientations) -> None:
        super().__init__()
        self.concat, self.mix = concat, mix

    def forward(self, maps: list[Tensor]) -> Tensor:
        if not torch.jit.is_scripting():
            kernels = cpu_kernels_for(maps)
            if kernels:
                return kernels.mix(maps, self.mix.matrix)[0]
        return self.mix(self.concat(maps))


class MixAndSplit(nn.Module):
    """On a CPU, each chunk is mixed straight into a map of its own."""

    def __init__(self, mix: MixOrientations, split: Split) -> None:
        super().__init__()
        self.mix, self.split = mix, split

    def forward(self, x: Tensor) -> list[Tensor]:
        if not torch.jit.is_scripting():
            kernels = cpu_kernels_for([x])
            if kernels:
                return kernels.mix([x], self.mix.matrix, self.split.chunks, self.mix.then_silu)
        return self.split(self.mix(x))
