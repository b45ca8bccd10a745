"""``conv_cfg=dict(type='SymmetricConv2d')``, for every OpenMMLab library."""

from mmengine.registry import MODELS

from r2mm.layers.symmetric import SymmetricConv2d

MODELS.register_module(module=SymmetricConv2d, force=True)
