"""Our heads under mmdet's interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.structures import InstanceData
from torch import Tensor

from r2mm.models.heads.base import DenseHead
from r2mm.models.heads.boxes import nms_settings
from r2mm.models.heads.loss import pad_targets
from r2mm.openmmlab.letterbox import to_original
from r2mm.structures.boxes import BOX_TYPES

CANDIDATES_PER_RESULT = 100  # only the best can reach ``max_per_img``


class MMDetHead(DenseHead):
    """A mixin that gives any of our heads ``loss``, ``predict`` and their ``_by_feat`` forms."""

    def loss(self, maps: Sequence[Tensor], data_samples: Any) -> dict[str, Tensor]:
        class_maps, box_maps = self(maps)
        return self.loss_by_feat(class_maps, box_maps, data_samples)

    def loss_by_feat(
        self, class_maps: list[Tensor], box_maps: list[Tensor], targets: Any, *_: Any
    ) -> dict[str, Tensor]:
        """``targets`` is mmdet's list of samples or of instances, or the result of ``pad_targets``."""
        if not isinstance(targets, Mapping):
            truths = [getattr(one, "gt_instances", one) for one in targets]
            boxes = [getattr(truth.bboxes, "tensor", truth.bboxes) for truth in truths]
            targets = pad_targets(boxes, [truth.labels for truth in truths])
        losses = self.losses(class_maps, box_maps, targets["boxes"], targets["labels"])
        # The recipe's learning rate is for a sum over the batch, and DDP averages over processes.
        images = len(class_maps[0]) * get_world_size()
        return {name: value * images for name, value in losses.items()}

    def predict(self, maps: Sequence[Tensor], data_samples: list, rescale: bool = False) -> list[InstanceData]:
        class_maps, box_maps = self(maps)
        return self.predict_by_feat(class_maps, box_maps, [s.metainfo for s in data_samples], rescale=rescale)

    def predict_by_feat(
        self, class_maps: list[Tensor], box_maps: list[Tensor], batch_img_metas: list[dict], rescale: bool = False
    ) -> list[InstanceData]:
        images = zip(*self.decode(class_maps, box_maps), batch_img_metas, strict=True)
        return [self._instances(boxes.detach(), scores.detach(), meta, rescale) for boxes, scores, meta in images]

    def _instances(self, values: Tensor, scores: Tensor, meta: Mapping, rescale: bool) -> InstanceData:
        min_score, iou, limit = nms_settings(self.test_cfg, refuse=False)  # it was checked as the head was built
        points, labels = (scores > min_score).nonzero(as_tuple=True)
        scores, best = scores[points, labels].topk(min(len(points), CANDIDATES_PER_RESULT * limit))
        boxes, labels = BOX_TYPES[self.BOX_TYPE](values[points[best]].cpu().numpy()), labels[best]
        height, width = meta["ori_shape" if rescale else "img_shape"][:2]
        boxes = (boxes.moved(to_original(meta)) if rescale else boxes).clipped((0, 0, width, height))
        inside = (boxes.areas > 0).nonzero()[0]
        kept = inside[boxes[inside].nms(scores.cpu().numpy()[inside], labels.cpu().numpy()[inside], iou)[:limit]]
        chosen = torch.as_tensor(kept, device=values.device)
        return InstanceData(bboxes=values.new_tensor(boxes[kept].values), scores=scores[chosen], labels=labels[chosen])


def for_mmdet(head: type[DenseHead]) -> type:
    """``head`` with the mixin, under its own name in this module, where pickle looks for it."""
    return globals().setdefault(head.__name__, type(head.__name__, (MMDetHead, head), {"__module__": __name__}))
