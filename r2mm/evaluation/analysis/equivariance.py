"""How far a network is from commuting with quarter turns, row by row."""

from typing import Any

import torch
from torch import Tensor, nn

from r2mm.evaluation.analysis.costs import rows_of
from r2mm.layers.fields import turn
from r2mm.layers.filters import Perturbation
from r2mm.layers.norm import NormAct
from r2mm.models.heads.base import DenseHead
from r2mm.models.heads.boxes import cell_centers, flatten_levels
from r2mm.structures.boxes import BOX_TYPES


def group_order(network: nn.Module) -> int:
    return next((module.order for module in network.modules() if isinstance(module, NormAct)), 1)


@torch.no_grad()
def fit_norms(network: nn.Module, images: Tensor) -> nn.Module:
    """Take the statistics of ``images``. Under fresh ones the maps fade, and any network would look equivariant."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    network.train()(images)
    return network.eval()


def _reach(head: DenseHead, box_map: Tensor) -> Tensor:
    """How far each point's box reaches to the left, top, right and bottom, in cells."""
    centers, cells = cell_centers([box_map], [1])
    boxes = BOX_TYPES[head.BOX_TYPE](head.CODER.decode(flatten_levels([box_map]), 0 * centers, cells).cpu().numpy())
    return box_map.new_tensor(boxes.bounds).abs().view(-1, *box_map.shape[2:], 4).permute(0, 3, 1, 2)


def _comparable(row: nn.Module, output: Any) -> Any:
    """A head's box maps as maps of four sides, which those of upright boxes already are."""
    if isinstance(row, DenseHead) and row.BOX_TYPE != "upright":
        return output[0], [_reach(row, box_map) for box_map in output[1]]
    return output


@torch.no_grad()
def row_outputs(network: nn.Module, images: Tensor) -> dict[str, Any]:
    outputs: dict[str, Any] = {}
    hooks = [
        row.register_forward_hook(lambda row, _, output, name=name: outputs.update({name: _comparable(row, output)}))
        for name, row in rows_of(network).items()
    ]
    network(images)
    for hook in hooks:
        hook.remove()
    return outputs


def _turned(output: Any, quarters: int, order: int) -> list[Tensor]:
    """What an equivariant row would give for the turned image."""
    if isinstance(output, Tensor):
        return [turn(output, quarters, order) if output.ndim == 4 else output]
    if isinstance(output[0], Tensor):  # the maps of another library's backbone or neck
        return [turn(x, quarters) for x in output]
    classes, sides = output  # a head's; its sides are listed clockwise
    return [turn(x, quarters) for x in classes] + [
        turn(x.roll(-quarters * x.shape[1] // 4, 1), quarters) for x in sides
    ]


def equivariance_errors(network: nn.Module, images: Tensor) -> dict[str, float]:
    """Each row's largest ``|f(turned x) - turned f(x)| / |f(x)|``. A group of order 2 has only the half turn."""
    order, rows = group_order(network), rows_of(network)
    upright, errors = row_outputs(network, images), dict[str, float]()
    for quarters in (2,) if order == 2 else (1, 2, 3):
        for name, output in row_outputs(network, images.rot90(quarters, (2, 3))).items():
            norms = [module.order for module in rows[name].modules() if isinstance(module, NormAct)]
            # The last norm knows whether the row ends on fields or on plain channels.
            own_order = norms[-1] if norms else order
            expected, found = (
                torch.cat([x.flatten() for x in _turned(maps, turns, own_order)])
                for maps, turns in ((upright[name], quarters), (output, 0))
            )
            errors[name] = max(errors.get(name, 0.0), float((found - expected).norm() / expected.norm()))
    return errors


def delta_sizes(network: nn.Module) -> dict[str, float]:
    """The root mean square of each Δ, by its layer's name."""
    return {
        name.removesuffix(".rotate.delta"): float(module.bias.detach().square().mean().sqrt())
        for name, module in network.named_modules()
        if isinstance(module, Perturbation)
    }
