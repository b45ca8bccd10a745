"""Muon (Jordan et al., 2024), in float32 and in batches: torch's and timm's use bfloat16, which most CPUs emulate."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS
from torch import Tensor
from torch.optim.adamw import adamw

QUINTIC, ITERATIONS = (3.4445, -4.775, 2.0315), 5
LEAST_ROWS = 8


def _inverse_roots(grams: Tensor) -> Tensor:
    """Newton-Schulz's iteration on a batch of Gram matrices, which are smaller than the matrices that they are of."""
    traces = grams.diagonal(0, 1, 2).sum(1)[:, None, None]
    grams, identity = grams / traces.clamp(min=1e-30), torch.eye(grams.shape[1], device=grams.device)
    roots = identity
    for _ in range(ITERATIONS):
        factor = torch.baddbmm(grams, grams, grams, beta=QUINTIC[1], alpha=QUINTIC[2]) + QUINTIC[0] * identity
        roots, grams = factor @ roots, factor @ grams @ factor
    return roots


def orthogonalized(filters: Sequence[Tensor]) -> list[Tensor]:
    """Each as a matrix with a row for each output, and singular values that are made about equal. Its RMS is 1."""
    matrices = [one.flatten(1) for one in filters]
    by_side, results = defaultdict(dict), list(filters)  # type: ignore[var-annotated]
    for index, matrix in enumerate(matrices):
        by_side[min(matrix.shape)][index] = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    for wide in by_side.values():
        roots = _inverse_roots(torch.stack([one @ one.T for one in wide.values()]))
        for (index, matrix), root in zip(wide.items(), roots, strict=True):
            result = root @ matrix if matrix is matrices[index] else matrix.T @ root
            results[index] = result.view(filters[index].shape)
    norms = torch._foreach_clamp_min(torch._foreach_norm(results), 1e-30)
    torch._foreach_div_(results, torch._foreach_div(norms, [one.numel() ** 0.5 for one in results]))
    return results


def _mixes_channels(weight: Tensor) -> bool:
    return weight.ndim > 1 and len(weight) >= LEAST_ROWS and weight.shape[1] > 1


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.Optimizer):
    """Filters that mix channels move equally far in each direction of their momentum. The rest follow AdamW.

    Args:
        gain: The RMS of such a filter's step, over ``lr``.
    """

    def __init__(
        self,
        params: Iterable,
        lr: float,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        gain: float = 0.4,
    ) -> None:
        # With `fused`, a loaded state's step counts go to the weights' device.
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, betas=betas, gain=gain, fused=True))

    def _states(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = weight.new_zeros(()) if name == "step" else torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]

    def _step_filters(self, weights: list[Any], group: dict[str, Any]) -> None:
        grads, means, momentum = [one.grad for one in weights], self._states(weights, "exp_avg"), group["betas"][0]
        torch._foreach_lerp_(means, grads, 1 - momentum)
        steps = orthogonalized(torch._foreach_lerp(grads, means, momentum))  # Nesterov's look ahead
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, steps, alpha=-group["lr"] * group["gain"])

    def _step_others(self, weights: list[Any], group: dict[str, Any]) -> None:
        means, squares, steps = (self._states(weights, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "fused")}
        settings |= dict(beta1=group["betas"][0], beta2=group["betas"][1], eps=1e-8, amsgrad=False, maximize=False)
        adamw(weights, [one.grad for one in weights], means, squares, [], steps, **settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [one for one in group["params"] if one.grad is not None]
            if filters := [one for one in trained if _mixes_channels(one)]:
                self._step_filters(filters, group)
            if others := [one for one in trained if not _mixes_channels(one)]:
                self._step_others(others, group)
