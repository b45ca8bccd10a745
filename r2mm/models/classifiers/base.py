"""timm's model contract, for any classifier made of a stem, stages and a final projection."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.kernels.recompute import recomputed
from r2mm.models.r2net import STRIDES

SMALL_INPUT_STRIDES = (1, 1, 1, 2, 2)


def resolve_strides(
    strides: Sequence[int] | None, small_input: bool, usual: Sequence[int] = STRIDES
) -> tuple[int, ...]:
    """The strides of the stem and the four stages."""
    if strides is None:
        return SMALL_INPUT_STRIDES if small_input else tuple(usual)
    if small_input or len(strides) != 5 or not (strides[0] in (1, 2, usual[0]) and set(strides[1:]) <= {1, 2}):
        raise UserError(f"give either small_input=True or five strides of 1 or 2, not strides={strides}")
    return tuple(strides)


class StagedClassifier(nn.Module):
    """``stem``, ``stages``, ``final``, then timm's pooling and linear head.

    Args:
        channels: The output channels of the stem and of each stage.
        strides: Their strides.
        num_features: The output channels of ``final``.
    """

    exact: bool  # whether a quarter turn leaves the logits unchanged
    usual_strides = STRIDES

    def __init__(
        self,
        stem: nn.Module,
        stages: nn.Sequential,
        final: nn.Module,
        channels: Sequence[int],
        strides: Sequence[int],
        num_features: int,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_chans, self.num_classes = in_chans, num_classes
        self.num_features = self.head_hidden_size = num_features
        self.grad_checkpointing = False
        self.stem, self.stages, self.final = stem, stages, final
        self.head = ClassifierHead(num_features, num_classes, global_pool, drop_rate)
        names = ["stem", *(f"stages.{i}" for i in range(len(stages)))]
        self.feature_info: list[dict[str, Any]] = [
            dict(num_chs=width, module=name) for width, name in zip(channels, names, strict=True)
        ]
        # Strides and centring leave no trace in the weights' shapes, so the state dict records them.
        centered = any(getattr(module, "centered", False) for module in stem.modules())
        self.register_buffer("geometry", torch.tensor([*strides, centered]))
        self._set_strides(strides)

    def _set_strides(self, strides: Sequence[int]) -> None:
        parts = zip([self.stem, *self.stages], self.feature_info, strides, accumulate(strides, mul), strict=False)
        for part, info, stride, reduction in parts:
            first: Any = next(module for module in part.modules() if hasattr(module, "set_stride"))
            first.set_stride(stride)
            info["reduction"] = reduction

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Weights bring their strides along, unless the model was given strides of its own."""
        if (stored := state_dict.get(f"{prefix}geometry")) is not None:
            (*strides, centered), (*own, own_centered) = stored.tolist(), self.get_buffer("geometry").tolist()
            if centered != own_centered or tuple(own) not in (self.usual_strides, tuple(strides)):
                raise UserError(f"these weights need strides={tuple(strides)} and centered={bool(centered)}")
            self._set_strides(strides)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        stage = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.(\d+)"
        return dict(stem=r"^stem", blocks=[(stage, None), (r"^final", (99999,))])

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if ".delta." in name}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of the stem (index 0) and the stages. Each is normalised already, so ``norm`` is moot."""
        if output_fmt != "NCHW":
            raise UserError(f"output_fmt must be 'NCHW', not {output_fmt!r}")
        wanted, last = feature_take_indices(len(self.feature_info), indices)
        parts = [self.stem, *self.stages][: last + 1 if stop_early else None]
        intermediates = []
        for index, part in enumerate(parts):
            x = recomputed(part, x) if self.grad_checkpointing else part(x)
            if index in wanted:
                intermediates.append(x)
        if intermediates_only:
            return intermediates
        return (self.final(x) if len(parts) == len(self.feature_info) else x), intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        wanted, last = feature_take_indices(len(self.feature_info), indices)
        self.stages = self.stages[:last]  # type: ignore[assignment]
        if prune_norm or len(self.stages) + 1 < len(self.feature_info):
            self.final = nn.Identity()
        if prune_head:
            self.reset_classifier(0, "")
        return wanted

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for stage in self.stages:
            x = recomputed(stage, x) if self.grad_checkpointing and not torch.jit.is_scripting() else stage(x)
        return self.final(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def default_cfg(first_conv: str, **overrides: Any) -> dict[str, Any]:
    """timm's description of a model's input and head. Inputs are RGB / 255, as in the detectors."""
    return {
        "num_classes": 1000,
        "input_size": (3, 224, 224),
        "pool_size": (7, 7),
        "crop_pct": 1.0,
        "interpolation": "bilinear",
        "mean": (0.0, 0.0, 0.0),
        "std": (1.0, 1.0, 1.0),
        "first_conv": first_conv,
        "classifier": "head.fc",
        "license": "apache-2.0",
        **overrides,
    }


def build(model_class: type[StagedClassifier], name: str, pretrained: bool, **options: Any) -> nn.Module:
    """Build a registered model the way ``timm.create_model`` expects."""
    if (output_stride := options.pop("output_stride", 32)) != 32:
        raise UserError(f"{name} has no dilated form, so output_stride must be 32, not {output_stride}: give strides")
    features = dict(flatten_sequential=True, out_indices=(0, 1, 2, 3, 4))
    model: Any = build_model_with_cfg(model_class, name, pretrained, feature_cfg=features, **options)
    if options.get("small_input"):
        model.pretrained_cfg.update(input_size=(3, 32, 32), pool_size=(8, 8))
    return model
