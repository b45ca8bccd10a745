"""Any timm classifier under mmengine's Runner, with batch augmentation on the model's device."""

import math
from collections.abc import Mapping
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModel
from timm.data import Mixup
from torch import Tensor

from r2mm.errors import UserError
from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.classifiers.base import StagedClassifier
from r2mm.models.normalized import Normalized


def jitter(
    images: Tensor, shift: float = 0, zoom: float = 0, degrees: float = 0, flip: float = 0, colour: float = 0
) -> Tensor:
    """Move, scale, turn, mirror and tint each image by its own random amounts, up to those given."""
    x, y, scale, angle, mirror, light, contrast, saturation = torch.rand(8, len(images), device=images.device) * 2 - 1
    if shift or zoom or degrees or flip:
        scale, angle, mirror = 1 + zoom * scale, math.radians(degrees) * angle, 1 - 2 * (mirror < 2 * flip - 1)
        cos, sin = scale * angle.cos(), scale * angle.sin()
        affine = torch.stack([cos * mirror, -sin, 2 * shift * x, sin * mirror, cos, 2 * shift * y], 1).view(-1, 2, 3)
        grid = F.affine_grid(affine, list(images.shape), align_corners=False)
        # Resampling between pixels blurs, so pure shifts move by whole ones.
        images = F.grid_sample(images, grid, "bilinear" if zoom or degrees else "nearest", "reflection", False)
    if colour:
        for axes, amount in (((1,), saturation), ((1, 2, 3), contrast)):
            images = images.mean(axes, keepdim=True).lerp(images, 1 + colour * amount.view(-1, 1, 1, 1))
        images = (images * (1 + colour * light.view(-1, 1, 1, 1))).clamp(0, 1)
    return images


@MODELS.register_module()
class TimmClassifier(BaseModel):
    """Trains with cross entropy, and predicts each image's five best classes.

    Args:
        name: For ``timm.create_model``, like ``options``.
        augment: The arguments of ``jitter``.
        mixing: The share of batches with mixup or cutmix.
    """

    PREFIX = "network.net."  # checkpoints leave it out, so that timm opens them

    def __init__(
        self,
        name: str,
        num_classes: int,
        options: Mapping | None = None,
        augment: Mapping | None = None,
        mixing: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(data_preprocessor=dict(type="BaseDataPreprocessor", non_blocking=True))
        options = dict(options or {})
        try:
            net = timm.create_model(name, num_classes=num_classes, **options)
        except (RuntimeError, TypeError) as error:
            raise UserError(f"timm cannot build {name!r} with the options {options}: {error}") from None
        self.network = Normalized(net, options.get("in_chans", 3))
        self.augment = dict(augment or {})
        self.mixup = Mixup(1.0, 1.0, prob=mixing, label_smoothing=0.0, num_classes=num_classes) if mixing else None
        self.label_smoothing = label_smoothing
        self.replay: GraphReplay | None = None

    def use_cuda_graphs(self) -> None:
        if isinstance(self.network.net, StagedClassifier) and not self.network.net.grad_checkpointing:
            self.replay = GraphReplay(self.network)

    def init_weights(self) -> None:
        """timm has initialised them."""

    def forward(self, inputs: Tensor, labels: Tensor | None = None, mode: str = "tensor") -> Any:
        images = inputs / 255
        if mode != "loss" or labels is None:
            logits = self.network(images)
            return logits if mode == "tensor" else list(logits.argsort(1, descending=True)[:, :5].cpu().numpy())
        with torch.autocast(images.device.type, enabled=False):
            images = jitter(images, **self.augment)
        targets = labels
        if self.mixup:
            even = len(labels) // 2 * 2  # it takes no odd batch, so the last image may go unmixed
            mixed, shares = self.mixup(images[:even], labels[:even])
            images, targets = (
                torch.cat([mixed, images[even:]]),
                torch.cat([shares, F.one_hot(labels[even:], shares.shape[1])]),
            )
        logits = (self.replay or self.network)(images).float()
        return {"loss": F.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)}
