"""SBDet as an mmdet detector. Importing this registers all of its parts."""

from collections.abc import Mapping
from typing import Any

import torch
from mmdet.models import BaseDetector, DetDataPreprocessor, SingleStageDetector
from mmdet.registry import MODELS
from mmengine.dataset import COLLATE_FUNCTIONS
from torch import Tensor

from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.detector import DenseDetector, assemble
from r2mm.models.neck import PathAggregation, SBDetNeck
from r2mm.models.yolov8 import YOLOv8Neck
from r2mm.openmmlab import backbones, heads  # noqa: F401

MODELS.register_module(module=SBDetNeck)
MODELS.register_module(module=YOLOv8Neck)


@MODELS.register_module()
class SBDet(SingleStageDetector):
    """A single-stage detector whose neck takes the backbone's size and options, so each is said once."""

    bbox_head: Any

    def __init__(
        self,
        backbone: Mapping,
        neck: Mapping,
        bbox_head: Mapping,
        test_cfg: Mapping | None = None,
        train_cfg: Mapping | None = None,
        data_preprocessor: Mapping | None = None,
        init_cfg: Mapping | None = None,
    ) -> None:
        BaseDetector.__init__(self, data_preprocessor or dict(type="SBDetPreprocessor"), init_cfg)
        self.train_cfg, self.test_cfg = train_cfg, test_cfg
        head = {**bbox_head, "test_cfg": test_cfg}
        self.backbone, self.neck, self.bbox_head = assemble(backbone, neck, head, MODELS.build)
        self.replay: GraphReplay | None = None

    def use_cuda_graphs(self) -> None:
        if isinstance(self.neck, PathAggregation) and not (self.backbone.with_cp or self.neck.with_cp):
            self.replay = GraphReplay(DenseDetector(self.backbone, self.neck, self.bbox_head), "maps")

    def loss(self, batch_inputs: Tensor, batch_data_samples: Any) -> dict[str, Tensor]:
        if not self.replay:
            return super().loss(batch_inputs, batch_data_samples)
        return self.bbox_head.loss_by_feat(*self.replay(batch_inputs), batch_data_samples)


@COLLATE_FUNCTIONS.register_module()
def collate_boxes(items: list[dict]) -> dict[str, Any]:
    """Three tensors for a whole batch of ``PackBoxes`` items: a loader sends each tensor separately."""
    images = torch.utils.data.default_collate([item["image"] for item in items])
    targets = heads.pad_targets([item["boxes"] for item in items], [item["labels"] for item in items])
    return {"inputs": images.permute(0, 3, 1, 2), "data_samples": targets}


@MODELS.register_module()
class SBDetPreprocessor(DetDataPreprocessor):
    """BGR bytes to RGB / 255. It takes mmdet's batches, and those of ``collate_boxes``."""

    def __init__(self) -> None:
        grey = 114 / 255  # mmdet pads after it scales
        super().__init__([0, 0, 0], [255, 255, 255], 32, grey, bgr_to_rgb=True)

    def forward(self, data: dict, training: bool = False) -> dict:
        if not isinstance(data.get("data_samples"), Mapping):
            return super().forward(data, training)
        wait = self.device.type != "cuda"
        targets = {key: x.to(self.device, non_blocking=not wait) for key, x in data["data_samples"].items()}
        images = data["inputs"].to(self.device, non_blocking=not wait)
        return {"inputs": images.flip(1) / 255, "data_samples": targets}
