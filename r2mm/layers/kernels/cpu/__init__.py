"""Fused float32 kernels for a CPU, compiled by Numba."""

from r2mm.layers.kernels.cpu.activation import silu_
from r2mm.layers.kernels.cpu.norm import norm_silu, norm_silu_grads
from r2mm.layers.kernels.cpu.pointwise import pointwise, spectrum

__all__ = ["norm_silu", "norm_silu_grads", "pointwise", "silu_", "spectrum"]
