"""SBDet as an mmdet detector. Importing this registers all of its parts."""

from collections.abc import Mapping
from typing import Any

import torch
from mmdet.models import BaseDetector, DetDataPreprocessor, SingleStageDetector
from mmdet.registry import MODELS
from mmengine.dataset import COLLATE_FUNCTIONS
from torch import Tensor

from r2mm.errors import UserError
from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.detector import PARTS, DenseDetector, build_detector
from r2mm.models.heads.base import DenseHead
from r2mm.models.heads.loss import pad_targets
from r2mm.models.normalization import BATCHING, Normalization, normalization_for
from r2mm.openmmlab.heads import for_mmdet
from r2mm.structures.bands import GREY

for _name, _part in PARTS.items():
    MODELS.register_module(_name, module=for_mmdet(_part) if issubclass(_part, DenseHead) else _part)


@MODELS.register_module()
class SBDetPreprocessor(DetDataPreprocessor):
    """Normalises mmdet's batches and those of ``collate_boxes``, by default to RGB / 255.

    Both hold values from 0 to 255: BGR where there are three channels, and otherwise in band order.
    """

    def __init__(self, normalize: Normalization | None = None, **settings: Any) -> None:
        normalize = normalize or normalization_for(settings)
        grey = float(((GREY - normalize.mean) / normalize.std).mean())  # mmdet pads after it scales
        batching = dict(pad_size_divisor=32, pad_value=grey) | {k: v for k, v in settings.items() if k in BATCHING}
        self.swaps = normalize.channels == 3 and not normalize.takes_bgr
        super().__init__([0], [1], bgr_to_rgb=self.swaps, **batching)
        self.mean, self.std = normalize.mean, normalize.std  # mmdet's constructor takes 1 or 3 bands

    def forward(self, data: dict, training: bool = False) -> dict:
        if (bands := len(data["inputs"][0])) != len(self.mean):
            raise UserError(f"the images have {bands} bands, but the backbone's in_channels is {len(self.mean)}")
        if not isinstance(data.get("data_samples"), Mapping):
            return super().forward(data, training)
        if self.batch_augments:
            raise UserError("data_preprocessor.batch_augments needs PackDetInputs and mmdet's own collate_fn")
        wait = self.device.type != "cuda"
        targets = {key: x.to(self.device, non_blocking=not wait) for key, x in data["data_samples"].items()}
        images = data["inputs"].to(self.device, non_blocking=not wait)
        images = ((images.flip(1) if self.swaps else images) - self.mean).div_(self.std)
        below, right = (-side % self.pad_size_divisor for side in images.shape[2:])
        if below or right:
            images = torch.nn.functional.pad(images, (0, right, 0, below), value=self.pad_value)
        return {"inputs": images, "data_samples": targets}


@MODELS.register_module()
class SBDet(SingleStageDetector):
    """The parts of ``build_detector``, with its ``exact``, ``box_type`` and ``multiple``, under mmdet's Runner."""

    bbox_head: Any

    def __init__(self, init_cfg: Mapping | None = None, **config: Any) -> None:
        network = build_detector(config, MODELS.build)
        settings = {**(config.get("data_preprocessor") or {}), "pad_size_divisor": network.multiple}
        BaseDetector.__init__(self, SBDetPreprocessor(network.normalize, **settings), init_cfg)
        self.train_cfg, self.test_cfg = config.get("train_cfg"), config.get("test_cfg")
        self.backbone, self.neck, self.bbox_head = network.backbone, network.neck, network.bbox_head
        self.exact, self.box_type, self.multiple = network.exact, network.box_type, network.multiple
        self.replay: GraphReplay | None = None

    def use_cuda_graphs(self) -> None:
        parts = (self.backbone, self.neck, self.bbox_head)
        if all(getattr(part, "replayable", False) for part in parts):
            self.replay = GraphReplay(DenseDetector(*parts), "maps")  # the preprocessor has normalised

    def loss(self, batch_inputs: Tensor, batch_data_samples: Any) -> dict[str, Tensor]:
        if not self.replay:
            return super().loss(batch_inputs, batch_data_samples)
        return self.bbox_head.loss_by_feat(*self.replay(batch_inputs), batch_data_samples)


@COLLATE_FUNCTIONS.register_module()
def collate_boxes(items: list[dict]) -> dict[str, Any]:
    """Three tensors for a whole batch of ``PackBoxes`` items: a loader sends each tensor separately."""
    images = [item["image"] for item in items]
    if len({image.dtype for image in images}) > 1:  # 8-bit files among deeper ones
        images = [image.float() for image in images]
    targets = pad_targets([item["boxes"] for item in items], [item["labels"] for item in items])
    return {"inputs": torch.utils.data.default_collate(images).permute(0, 3, 1, 2), "data_samples": targets}
