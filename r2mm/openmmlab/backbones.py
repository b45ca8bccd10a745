"""The backbones with mmdet's ``init_cfg``."""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import MODELS
from torch import Tensor

from r2mm.checkpoints.files import load_weights, read_checkpoint
from r2mm.errors import UserError
from r2mm.models import backbone, yolov8


@MODELS.register_module()
class R2Net(backbone.R2Net):
    """``init_cfg=dict(type='Pretrained', checkpoint=...)`` takes a classifier's or a detector's checkpoint."""

    def __init__(self, *args: Any, init_cfg: Mapping | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if init_cfg and (not isinstance(init_cfg, Mapping) or init_cfg.get("type") != "Pretrained"):
            raise UserError(f"{type(self).__name__}'s init_cfg must be dict(type='Pretrained', checkpoint=...)")
        if init_cfg and init_cfg["checkpoint"].startswith(("torchvision://", "open-mmlab://", "mmcls://")):
            raise UserError(
                f"{init_cfg['checkpoint']} is not {type(self).__name__}'s weights: "
                "add _delete_=True to the backbone, or set its init_cfg=None"
            )
        self.init_cfg = init_cfg
        self.is_random = False

    def init_weights(self) -> None:
        self.is_random = True
        if not self.init_cfg:
            return
        source = self.init_cfg["checkpoint"]
        stored = read_checkpoint(source)["state_dict"]
        prefix = self.init_cfg.get("prefix", "backbone").rstrip(".") + "."
        state = {key.removeprefix(prefix): value for key, value in stored.items()}
        state = {key: value for key, value in state.items() if key.startswith(("stem.", "stages."))}
        if (stem := state.get("stem.conv.weight")) is not None and stem.shape[1] == 1:
            channels = self.get_parameter("stem.conv.weight").shape[1]
            state["stem.conv.weight"] = stem.repeat(1, channels, 1, 1) / channels  # the same on grey images
        load_weights(self, state, source)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.is_random &= f"{prefix}stem.conv.weight" not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        # Checked this late because the runner applies `load_from` after `init_weights`.
        if self.is_random and self.training and (self.frozen_stages >= 0 or self.norm_eval):
            raise UserError(
                "frozen_stages and norm_eval would freeze random weights: give the backbone an init_cfg, "
                "or set frozen_stages=-1 and norm_eval=False"
            )
        return super().forward(x)


@MODELS.register_module()
class YOLOv8Backbone(R2Net, yolov8.YOLOv8Backbone):
    pass
