"""From a head's maps to boxes. Boxes are xyxy, in the input's pixels."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms

BINS = 16


def flatten_levels(maps: Sequence[Tensor]) -> Tensor:
    """``(N, C, H, W)`` per level to ``(N, points, C)``, in at least float32."""
    flat = torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], 1)
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def cell_centers(maps: Sequence[Tensor], strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each point's position ``(points, 2)`` and stride ``(points, 1)``."""
    levels = []
    for x, stride in zip(maps, strides, strict=True):
        rows, columns = ((torch.arange(n, device=x.device) + 0.5) * stride for n in x.shape[2:])
        ys, xs = torch.meshgrid(rows, columns, indexing="ij")
        levels.append(torch.stack([xs, ys, torch.full_like(xs, stride)], 2).flatten(0, 1))
    points = torch.cat(levels)
    return points[:, :2], points[:, 2:]


def decode_boxes(side_logits: Tensor, centers: Tensor, strides: Tensor) -> Tensor:
    """Boxes ``(..., 4)`` from the expected distance to each side, given logits ``(..., 4 * BINS)``."""
    bins = torch.arange(BINS, device=side_logits.device, dtype=side_logits.dtype)
    distances = (side_logits.reshape(*side_logits.shape[:-1], 4, BINS).softmax(-1) * bins).sum(-1) * strides
    return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)


def decode(class_maps: Sequence[Tensor], side_maps: Sequence[Tensor], strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A box ``(N, points, 4)`` and class scores ``(N, points, classes)`` for every point."""
    boxes = decode_boxes(flatten_levels(side_maps), *cell_centers(side_maps, strides))
    return boxes, flatten_levels(class_maps).sigmoid()


def suppress(
    boxes: Tensor, scores: Tensor, min_score: float, iou: float, limit: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Multi-label, class-wise NMS for one image: boxes, scores and labels, best first."""
    points, labels = (scores > min_score).nonzero(as_tuple=True)
    scores = scores[points, labels]
    if limit and len(scores) > 100 * limit:  # only the best can reach the limit
        scores, best = scores.topk(100 * limit)
        points, labels = points[best], labels[best]
    boxes = boxes[points]
    kept = batched_nms(boxes, scores, labels, iou)[:limit]
    return boxes[kept], scores[kept], labels[kept]


def nms_settings(test_cfg: Mapping | None) -> tuple[float, float, int]:
    """The arguments of ``suppress`` from an mmdet ``test_cfg``."""
    cfg = (test_cfg or {}).get("rcnn", test_cfg or {})
    return cfg.get("score_thr", 0.001), cfg.get("nms", {}).get("iou_threshold", 0.7), cfg.get("max_per_img", 300)
