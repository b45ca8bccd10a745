"""A timm classifier with its own normalisation inside."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class Normalized(nn.Module):
    """Takes bands from 0 to 1, like the detectors."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: Any, channels: int, statistics: Mapping | None = None) -> None:
        super().__init__()
        self.net, self.exact = net, getattr(net, "exact", False)
        for name in ("mean", "std"):
            values = torch.tensor((statistics or {}).get(name) or net.pretrained_cfg[name], dtype=torch.float32)
            values = values if len(values) == channels else values.mean().repeat(channels)
            self.register_buffer(name, values[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)
