"""Feature maps under the four turns (the paper's Figures 6 and 10), and LayerCAM heat maps (Figure 11)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from r2mm.data.images.pictures import picture
from r2mm.evaluation.analysis.costs import rows_of
from r2mm.evaluation.analysis.equivariance import group_order, row_outputs
from r2mm.layers.fields import to_fields, turn
from r2mm.models.detector import DenseDetector


def _grid(rows: int, columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(2.3 * columns, 2.3 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, subplot_kw=dict(xticks=[], yticks=[]))


def _shown(images: Tensor) -> np.ndarray:
    return picture(255 * images[0].permute(1, 2, 0).numpy())


def _map_rows(outputs: dict[str, Any]) -> list[str]:
    return [name for name, output in outputs.items() if getattr(output, "ndim", 0) == 4 and output.shape[2] > 1]


def draw_feature_maps(network: nn.Module, images: Tensor, target: Path) -> None:
    """One channel of three rows, turned back: an equivariant network repeats its first column."""
    order = group_order(network)
    outputs = [row_outputs(network, images.rot90(quarters, (2, 3))) for quarters in range(4)]
    names = _map_rows(outputs[0])[:7]
    names = names[2::2] or names
    figure, axes = _grid(len(names) + 1, 4)
    for quarters in range(4):
        axes[0, quarters].imshow(_shown(images.rot90(quarters, (2, 3))))
        axes[0, quarters].set_title(f"turned by {90 * quarters}°")
        for line, name in enumerate(names, 1):
            upright = to_fields(outputs[0][name], order)[0, :, :, 0]
            field = upright.flatten(0, 1).std(0).argmax()  # the one that shows most
            back = to_fields(turn(outputs[quarters][name], -quarters, order), order)[0, :, :, 0, field]
            axes[line, quarters].imshow(back, vmin=upright[..., field].min(), vmax=upright[..., field].max())
            axes[line, 0].set_ylabel(f"row {name}, turned back")
    figure.savefig(target, dpi=100)


def layer_cam(network: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """LayerCAM (Jiang et al., 2021) of the best class, or of the confident detections, at three depths."""
    rows, maps = rows_of(network), {}
    detects = isinstance(network, DenseDetector)
    names = ["15", "18", "21"] if detects else _map_rows(row_outputs(network, images))[:9][::-2][:3][::-1]
    hooks = [rows[n].register_forward_hook(lambda _, __, output, n=n: maps.update({n: output})) for n in names]
    with torch.enable_grad():
        output = network(images.clone().requires_grad_())
        scores = output[1].amax(2) if detects else output
        chosen = scores[scores >= (scores.max() / 2 if detects else scores.max())].sum()
    for hook in hooks:
        hook.remove()
    heat = {}
    for (name, activation), grad in zip(maps.items(), torch.autograd.grad(chosen, list(maps.values())), strict=True):
        evidence = (grad.relu() * activation.detach()).sum(1, keepdim=True).relu()
        heat[name] = F.interpolate(evidence, images.shape[2:], mode="bilinear")[0, 0]
    return heat


def draw_heat_maps(network: nn.Module, images: Tensor, target: Path) -> None:
    heat = layer_cam(network, images)
    figure, axes = _grid(1, len(heat) + 1)
    for cell in axes[0]:
        cell.imshow(_shown(images))
    for cell, (name, values) in zip(axes[0, 1:], heat.items(), strict=True):
        cell.imshow(values, cmap="turbo", alpha=0.55, vmin=0, vmax=max(float(values.max()), 1e-12))
        cell.set_title(f"LayerCAM, row {name}")
    figure.savefig(target, dpi=130)
