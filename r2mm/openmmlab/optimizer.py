"""Optimisation that never waits for the device: parameter groups, mixed precision and accumulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import Tensor, nn


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class DecayFiltersOnly(DefaultOptimWrapperConstructor):
    """No weight decay on biases, norms and Δ, in three groups: one per parameter would slow every step.

    ``paramwise_cfg=dict(delta_lr_mult=...)`` scales the learning rate of Δ.
    """

    paramwise_cfg: dict[str, Any]

    def __call__(self, model: nn.Module) -> OptimWrapper:
        if set(self.paramwise_cfg) - {"delta_lr_mult"}:  # mmengine's own settings need its own groups
            self.paramwise_cfg = {"norm_decay_mult": 0, "bias_decay_mult": 0, **self.paramwise_cfg}
            return super().__call__(model)
        decayed, plain, deltas = [], [], []  # type: ignore[var-annotated]
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                (deltas if ".delta." in name else decayed if parameter.ndim > 1 else plain).append(parameter)
        delta_lr = self.optimizer_cfg["lr"] * self.paramwise_cfg.get("delta_lr_mult", 1)
        groups = [dict(params=decayed), dict(params=plain, weight_decay=0.0)]
        groups += [dict(params=deltas, weight_decay=0.0, lr=delta_lr)] if deltas else []
        optimizer = OPTIMIZERS.build({**self.optimizer_cfg, "params": groups})
        return OPTIM_WRAPPERS.build(self.optim_wrapper_cfg, default_args=dict(optimizer=optimizer))


@OPTIM_WRAPPERS.register_module()
class AutocastOptimWrapper(OptimWrapper):
    """Mixed precision on CPUs too.

    Args:
        dtype: ``'float32'``, ``'bfloat16'``, or ``'float16'``, which scales the loss.
        sum_gradients: Sum over accumulated steps, where mmengine averages.
    """

    def __init__(self, dtype: str = "float32", sum_gradients: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dtype, self.sum_gradients = getattr(torch, dtype), sum_gradients
        self.trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.device_type = self.trained[0].device.type
        self.scaler = torch.amp.GradScaler(self.device_type, enabled=dtype == "float16")

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        autocast = torch.autocast(self.device_type, self.dtype, enabled=self.dtype != torch.float32)
        with super().optim_context(model), autocast:
            yield

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss if self.sum_gradients else super().scale_loss(loss))

    def step(self, **kwargs: Any) -> None:
        if self.clip_grad_kwargs:
            self.scaler.unscale_(self.optimizer)
            self.clip_func(self.trained, **self.clip_grad_kwargs)
        self.scaler.step(self.optimizer, **kwargs)
        self.scaler.update()
