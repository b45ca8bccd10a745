"""The heads under mmdet's interface: ``loss_by_feat`` and ``predict_by_feat``."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from r2mm.models.heads import towers as head
from r2mm.models.heads.boxes import decode, nms_settings, suppress
from r2mm.models.heads.loss import detection_losses


def pad_targets(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> dict[str, Tensor]:
    """Per-image boxes and labels as ``(N, boxes, 4)`` and ``(N, boxes)``, with label -1 for padding."""
    # The extra image makes a batch with no boxes one box wide.
    return {
        "boxes": pad_sequence([*boxes, boxes[0].new_zeros(1, 4)], batch_first=True)[:-1],
        "labels": pad_sequence([*labels, labels[0].new_zeros(1)], batch_first=True, padding_value=-1)[:-1],
    }


@MODELS.register_module()
class SBDetHead(head.SBDetHead):
    """``test_cfg`` takes ``score_thr``, ``nms=dict(iou_threshold=...)`` and ``max_per_img``."""

    def __init__(self, *args: Any, train_cfg: object = None, test_cfg: Mapping | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.test_cfg = test_cfg

    def loss(self, maps: Sequence[Tensor], data_samples: Any) -> dict[str, Tensor]:
        class_maps, side_maps = self(maps)
        return self.loss_by_feat(class_maps, side_maps, data_samples)

    def loss_by_feat(
        self, class_maps: list[Tensor], side_maps: list[Tensor], targets: Any, *_: Any
    ) -> dict[str, Tensor]:
        """``targets`` is mmdet's list of samples or of instances, or the result of ``pad_targets``."""
        if not isinstance(targets, Mapping):
            truths = [getattr(one, "gt_instances", one) for one in targets]
            targets = pad_targets([truth.bboxes for truth in truths], [truth.labels for truth in truths])
        with torch.autocast(class_maps[0].device.type, enabled=False):
            losses = detection_losses(class_maps, side_maps, self.strides, targets["boxes"], targets["labels"])
        # The recipe's learning rate is for a sum over the batch, and DDP averages over processes.
        images = len(class_maps[0]) * get_world_size()
        return {name: value * images for name, value in losses.items()}

    def predict(self, maps: Sequence[Tensor], data_samples: list, rescale: bool = False) -> list[InstanceData]:
        class_maps, side_maps = self(maps)
        return self.predict_by_feat(class_maps, side_maps, [s.metainfo for s in data_samples], rescale=rescale)

    def predict_by_feat(
        self, class_maps: list[Tensor], side_maps: list[Tensor], batch_img_metas: list[dict], rescale: bool = False
    ) -> list[InstanceData]:
        results = []
        for boxes, scores, meta in zip(*decode(class_maps, side_maps, self.strides), batch_img_metas, strict=True):
            boxes, scores, labels = suppress(boxes, scores, *nms_settings(self.test_cfg))
            if rescale:
                boxes = boxes - boxes.new_tensor(meta.get("margin", (0, 0))).repeat(2)
                boxes = boxes / boxes.new_tensor(meta["scale_factor"]).repeat(2)
            height, width = meta["ori_shape" if rescale else "img_shape"][:2]
            boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
            results.append(InstanceData(bboxes=boxes, scores=scores, labels=labels))
        return results


@MODELS.register_module()
class SBDetExactHead(SBDetHead, head.SBDetExactHead):
    """The same assignment, losses and decoding, on the exactly equivariant towers."""
