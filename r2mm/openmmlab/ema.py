"""The recipe's moving average of the weights, for mmengine's ``EMAHook``."""

import math
from typing import Any

import torch
from mmengine.model import ExponentialMovingAverage
from mmengine.registry import MODELS
from torch import nn


@MODELS.register_module()
class RampedEMA(ExponentialMovingAverage):
    """Decay ``(1 - momentum) × (1 - exp(-steps / ramp))``, buffers included, in one call for all tensors."""

    def __init__(self, model: nn.Module, momentum: float = 1e-4, ramp: float = 2000, **kwargs: Any) -> None:
        super().__init__(model, momentum, update_buffers=True, **kwargs)
        self.ramp = ramp
        names = [name for name, tensor in self.avg_parameters.items() if tensor.is_floating_point()]
        source = model.state_dict(keep_vars=True)
        self.pairs = [self.avg_parameters[name] for name in names], [source[name] for name in names]

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        decay = (1 - self.momentum) * (1 - math.exp(-int(self.steps) / self.ramp))
        torch._foreach_lerp_(*self.pairs, 1 - decay)
        self.steps += 1
