"""The few layers of a fused model that torch lacks. Traced or exported, they are plain operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.layers.centering import center_filter
from r2mm.layers.fields import GConcat, Split
from r2mm.layers.kernels.backends import cpu_kernels_for, is_plain_run
from r2mm.layers.kernels.fourier import FOURIER_INPUT, FOURIER_OUTPUT
from r2mm.layers.kernels.routes import mix_orientations


class CenteredConv2d(nn.Conv2d):
    """A strided convolution about the map's centre, which depends on whether its sides are odd or even."""

    def filter_for(self, x: Tensor) -> Tensor:
        geometry: Any = (self.stride, self.padding, self.dilation)
        return center_filter(self.weight, list(x.shape[2:]), *geometry)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filter_for(x), self.bias, self.stride, self.padding, self.dilation, self.groups)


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


class SameMaps(nn.Module):
    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return maps


class SiLU(nn.SiLU):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            kernels = cpu_kernels_for([x])
            if kernels:
                return kernels.silu_(x)
        return F.silu(x, inplace=True)


class FourierConv(nn.Module):
    """A pointwise group convolution as the five groups of ``conv``."""

    into: Tensor
    back: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.then_silu = conv, False
        self.register_buffer("into", conv.weight.new_tensor(FOURIER_INPUT))
        self.register_buffer("back", conv.weight.new_tensor(FOURIER_OUTPUT))

    def _mixed(self, x: Tensor, matrix: Tensor) -> Tensor:
        if torch.jit.is_tracing():
            batch, _, height, width = x.shape  # ONNX has no channels-last memory
            return (matrix @ x.reshape(batch, matrix.shape[1], -1)).reshape(batch, -1, height, width)
        return mix_orientations(x, matrix)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            results = _in_one_pass(self, [x], 1)
            if results:
                return results[0]
        x = self._mixed(self.conv(self._mixed(x, self.into)), self.back)
        return F.silu(x, inplace=True) if self.then_silu else x


def _in_one_pass(layer: Any, maps: list[Tensor], chunks: int) -> list[Tensor] | None:
    weight, bias = layer.conv.weight, layer.conv.bias
    kernels = not weight.requires_grad and cpu_kernels_for(maps)
    return kernels.pointwise(maps, weight, bias, chunks, layer.then_silu) if kernels else None


class JoinedFourierConv(nn.Module):
    """On a CPU, it reads each map where it lies, and writes each chunk into a map of its own."""

    def __init__(self, layer: FourierConv, chunks: int) -> None:
        super().__init__()
        self.concat, self.layer, self.split = GConcat(4), layer, Split(chunks, 4)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        if not torch.jit.is_scripting():
            results = _in_one_pass(self.layer, maps, self.split.chunks)
            if results:
                return results
        x = self.layer(self.concat(maps))
        return self.split(x) if self.split.chunks > 1 else [x]
