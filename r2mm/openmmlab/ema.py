"""The recipe's moving average of the weights."""

import math
from typing import Any

import torch
from mmdet.models import ExpMomentumEMA
from mmengine.hooks import EMAHook
from mmengine.registry import HOOKS, MODELS
from torch import nn


@MODELS.register_module()
class RampedEMA(ExpMomentumEMA):
    """mmdet's, with the buffers, in one call for all tensors: a call for each would slow every step."""

    def __init__(self, model: nn.Module, momentum: float = 1e-4, ramp: int = 2000, **kwargs: Any) -> None:
        super().__init__(model, momentum, ramp, update_buffers=True, **kwargs)
        names = [name for name, tensor in self.avg_parameters.items() if tensor.is_floating_point()]
        source = model.state_dict(keep_vars=True)
        self.pairs = [self.avg_parameters[name] for name in names], [source[name] for name in names]

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        if (steps := int(self.steps)) % self.interval == 0:
            torch._foreach_lerp_(*self.pairs, self.momentum + (1 - self.momentum) * math.exp(-steps / self.gamma))
        self.steps += 1


@HOOKS.register_module()
class SteppedEMAHook(EMAHook):
    """Where gradients are accumulated, the average advances only when the weights do."""

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.optim_wrapper.should_update():
            super().after_train_iter(runner, *args, **kwargs)
