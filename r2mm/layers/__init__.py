"""Equivariant layers, on torch alone. ``fields`` describes the maps that they take and give."""

from r2mm.layers.blocks import GSPPF, LightDown, R2GCBA1x1, R2GCBA3x3, R2Lifting, R2NetBlock, TransferBlock
from r2mm.layers.conv import DepthwiseGConv, FullGConv, LiftingGConv, PointwiseGConv, R2GConv, R2GUp
from r2mm.layers.fields import GConcat, Group, OrientationPool, turn
from r2mm.layers.norm import NormAct
from r2mm.layers.symmetric import SymmetricConv2d
from r2mm.layers.symmetrize import symmetrize

__all__ = [
    "GSPPF",
    "DepthwiseGConv",
    "FullGConv",
    "GConcat",
    "Group",
    "LiftingGConv",
    "LightDown",
    "NormAct",
    "OrientationPool",
    "PointwiseGConv",
    "R2GCBA1x1",
    "R2GCBA3x3",
    "R2GConv",
    "R2GUp",
    "R2Lifting",
    "R2NetBlock",
    "SymmetricConv2d",
    "TransferBlock",
    "symmetrize",
    "turn",
]
