"""Give an existing network symmetric filters, and find the layers that still break the symmetry."""

import copy
from collections import defaultdict, deque
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from r2mm.errors import UserError
from r2mm.layers.symmetric import SymmetricConv2d, Transform, generators

TOLERANCE = 1e-4  # relative; one layer's rounding in float32 stays far below it
DEFAULT_SIZE = 224


def symmetrize(
    model: nn.Module, symmetry: str = "rot90", example: Tensor | None = None
) -> tuple[nn.Module, dict[str, str]]:
    """Return a copy of `model` whose convolutions have the nearest symmetric filters, and a report.

    The report maps the name of each layer that still breaks the symmetry to the reason; the model's own
    name is ''. It is measured in eval mode on `example` (N, C, H, W), or else on noise of 224×224, and holds
    for that size.
    """
    transforms = generators(symmetry)
    converted: dict[int, Any] = {}
    report = {}
    convolutions = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}
    for name, conv in convolutions.items():
        if conv.kernel_size == conv.stride == (1, 1):
            continue  # already symmetric
        try:
            converted[id(conv)] = _convert(conv, symmetry)
        except UserError as error:
            report[name] = f"not converted: {error}"
    model = copy.deepcopy(model, memo=converted)

    try:
        images = _noise_for(list(convolutions.values())) if example is None else example.float()
        for transform in transforms:
            report = _Probe(model, transform).measure(images) | report
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        if example is not None:
            raise UserError(f"the model fails on the example, or on it turned or flipped: {cause}") from error
        report[""] = f"not measured, as the model fails on noise of size {DEFAULT_SIZE} ({cause}): pass example="
    return model, {name: report[name] for name, _ in model.named_modules() if name in report}


def _convert(conv: Any, symmetry: str) -> SymmetricConv2d:
    if type(conv) not in (nn.Conv2d, SymmetricConv2d):
        raise UserError(f"{type(conv).__name__} may compute something other than nn.Conv2d does")
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    options = {name: getattr(conv, name) for name in (*names, "padding_mode")}
    layer = SymmetricConv2d(**options, device=conv.weight.device, dtype=conv.weight.dtype, symmetry=symmetry)
    layer.set_filter(conv.filter() if isinstance(conv, SymmetricConv2d) else conv.weight)
    layer.weight.requires_grad_(conv.weight.requires_grad)
    layer.bias = copy.deepcopy(conv.bias)
    return layer.train(conv.training)


def _noise_for(convolutions: list[nn.Conv2d]) -> Tensor:
    channels, device = (convolutions[0].in_channels, convolutions[0].weight.device) if convolutions else (3, None)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, channels, DEFAULT_SIZE, DEFAULT_SIZE, generator=generator).to(device)


class _Probe:
    """Runs a model on images and then on their transform, comparing what enters and leaves each module.

    A wrong tensor is blamed on the innermost running module and replaced with the right one, so that one
    fault neither hides the next nor spreads the blame.
    """

    def __init__(self, model: nn.Module, transform: Transform) -> None:
        self.model = copy.deepcopy(model).float().eval()
        self.transform = transform
        self.recording = True
        self.recorded: dict[str, deque[Tensor]] = defaultdict(deque)
        self.running: list[tuple[str, nn.Module]] = []
        self.faults: dict[str, str] = {}
        for name, module in self.model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(self._leave)

    @torch.no_grad()
    def measure(self, images: Tensor) -> dict[str, str]:
        self.model(images.clone())
        self.recording = False
        self.model(self.transform(images))
        return self.faults

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> Any:
        if self.running:
            inputs = tree_map_only(Tensor, self._check, inputs)
        self.running.append((name, module))
        return inputs

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        output = tree_map_only(Tensor, self._check, output)
        self.running.pop()
        return output

    def _check(self, actual: Tensor) -> Tensor:
        name, module = self.running[-1]
        if not actual.is_floating_point():
            return actual
        if self.recording:
            self.recorded[name].append(actual.clone())
            return actual
        if not self.recorded[name]:  # the model took another path this time
            return actual
        original = self.recorded[name].popleft()
        # Tokens and flattened maps have no known layout, but must hold the same values in some order.
        if actual.ndim != 4 and _error(actual.flatten().sort()[0], original.flatten().sort()[0]) < TOLERANCE:
            return actual
        allowed = [original]  # invariant
        if actual.ndim == 4:  # or equivariant, with the channels first or last
            allowed = [
                self.transform(original),
                self.transform(original.movedim(3, 1)).movedim(1, 3),
                original,
            ]
        errors = [_error(actual, expected) for expected in allowed]
        error = min(errors)
        if error >= TOLERANCE:
            self.faults.setdefault(name, f"{type(module).__name__}: relative error {error:.2g}")
        # A wrong map is as far from one law as from another, so it gets the usual one.
        expected = allowed[errors.index(error)] if error < TOLERANCE else allowed[0]
        return expected.contiguous() if expected.shape == actual.shape else actual


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
