"""Parameters and true FLOPs, per row of the paper's Table 7."""

from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from r2mm.inference.fuse import fuse
from r2mm.layers.kernels.routes import Routes
from r2mm.models.classifiers.base import StagedClassifier
from r2mm.models.detector import DenseDetector


def rows_of(network: nn.Module) -> dict[str, nn.Module]:
    """A network's parts in the order they run; for a model that is not ours, its children."""
    net: Any = getattr(network, "net", network)
    if isinstance(net, DenseDetector):
        return {str(number): row for number, row in net.rows().items()}
    if isinstance(net, StagedClassifier):
        rows = [net.stem, *(row for stage in net.stages for row in stage.children()), net.final, net.head]
        return {str(number): row for number, row in enumerate(rows)}
    return {name: child for name, child in net.named_children() if any(True for _ in child.parameters())}


def costs(network: nn.Module, channels: int, size: int) -> dict[str, tuple[str, int, int]]:
    """Each row's kind, parameters and FLOPs for one image, and a ``'total'``.

    A multiply-add is two FLOPs, and each convolution counts as defined, whichever shortcut runs it.
    """
    plain, flops = fuse(network, Routes()).to("meta"), dict[str, int]()
    counter = FlopCounterMode(display=False)

    def add(name: str, sign: int) -> Any:
        return lambda *_: flops.update({name: flops.get(name, 0) + sign * counter.get_total_flops()})

    for name, row in rows_of(plain).items():
        row.register_forward_pre_hook(add(name, -1))
        row.register_forward_hook(add(name, +1))
    with torch.no_grad(), counter:
        plain(torch.empty(1, channels, size, size, device="meta"))
    flops["total"] = counter.get_total_flops()
    return {
        name: (type(row).__name__, sum(p.numel() for p in row.parameters()), flops.get(name, 0))
        for name, row in {**rows_of(network), "total": network}.items()
    }
