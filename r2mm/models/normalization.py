"""What mmdet's ``data_preprocessor`` does to an image, as a layer that prediction and exports can hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from r2mm.errors import UserError

TYPES = ("SBDetPreprocessor", "DetDataPreprocessor")
NORMALIZING = ("mean", "std", "bgr_to_rgb", "rgb_to_bgr")
# These only shape a batch, and never reach the network.
BATCHING = ("pad_size_divisor", "pad_value", "non_blocking", "boxtype2tensor", "batch_augments")


def _per_band(name: str, values: Sequence[float] | float, channels: int) -> Tensor:
    column = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
    if len(column) not in (1, channels):
        raise UserError(f"data_preprocessor.{name} has {len(column)} values, but the model takes {channels} bands")
    if not column.isfinite().all() or (name == "std" and not (column > 0).all()):
        raise UserError(f"data_preprocessor.{name} cannot be {values}")
    return column.expand(channels, 1, 1).clone()


class Normalization(nn.Module):
    """From images in 0..1, RGB or in band order, to what the backbone takes.

    Args:
        mean: In 0..255 and in the backbone's order of channels, like ``std``.
        takes_bgr: Whether that order is blue, green, red.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int = 3, mean: Any = 0.0, std: Any = 255.0, takes_bgr: bool = False) -> None:
        super().__init__()
        self.channels, self.takes_bgr = channels, takes_bgr
        self.register_buffer("mean", _per_band("mean", mean, channels), persistent=False)
        self.register_buffer("std", _per_band("std", std, channels), persistent=False)
        self.rescales = bool(self.mean.any() or (self.std != 255).any())

    def forward(self, images: Tensor) -> Tensor:
        if self.takes_bgr:
            images = images.flip(1)
        return (images - self.mean / 255) / (self.std / 255) if self.rescales else images


def normalization_for(config: Mapping | None, channels: int = 3, statistics: Mapping | None = None) -> Normalization:
    """What a ``data_preprocessor`` asks for. Without its mean and std, the backbone's ``statistics`` apply."""
    config = {key: value for key, value in (config or {}).items() if value is not None and key != "_scope_"}
    kind = str(config.pop("type", TYPES[0])).removeprefix("mmdet.")
    if kind not in TYPES:
        raise UserError(f"SBDet's data_preprocessor must be a {' or a '.join(TYPES)}, not a {kind}")
    if unknown := sorted(set(config) - {*NORMALIZING, *BATCHING}):
        raise UserError(f"SBDet cannot obey data_preprocessor.{unknown[0]}")
    if ("mean" in config) != ("std" in config):
        raise UserError("data_preprocessor needs both a mean and a std, or neither")
    if "mean" in config or kind == "DetDataPreprocessor":  # mmdet's defaults: BGR, from 0 to 255
        statistics, swaps = dict(mean=config.get("mean", 0.0), std=config.get("std", 1.0)), False
    else:
        swaps = channels == 3
    swaps = config.get("bgr_to_rgb", swaps) or config.get("rgb_to_bgr", False)
    if swaps and channels != 3:
        raise UserError(f"data_preprocessor.bgr_to_rgb is for 3 channels, but the model takes {channels} bands")
    return Normalization(channels, **(statistics or {}), takes_bgr=channels == 3 and not swaps)
