"""YOLOv8's three losses."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from r2mm.models.heads.assigner import assign, complete_iou
from r2mm.models.heads.boxes import BINS, cell_centers, decode_boxes, flatten_levels

GAINS = {"loss_box": 7.5, "loss_cls": 0.5, "loss_dfl": 1.5}


def distribution_focal_loss(side_logits: Tensor, distances: Tensor) -> Tensor:
    """Cross entropy against the two bins around each distance ``(..., 4)``, averaged over the sides."""
    bins = torch.arange(BINS, device=distances.device)
    shares = (1 - (distances.clamp(0, BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * side_logits.unflatten(-1, (4, BINS)).log_softmax(-1)).sum(-1).mean(-1)


def detection_losses(
    class_maps: Sequence[Tensor], side_maps: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    """The losses per unit of target, given padded ``boxes`` ``(N, boxes, 4)`` and ``labels`` (-1 pads)."""
    logits, side_logits = flatten_levels(class_maps), flatten_levels(side_maps)
    centers, cells = cell_centers(side_maps, strides)
    predicted = decode_boxes(side_logits.detach(), centers, cells)
    points, targets = assign(logits, predicted, centers, boxes, labels, min(strides))
    top_k = points.shape[2]

    # From here on, only the candidates are looked at: one row each.
    points, targets = points.flatten(1), targets.flatten(1)
    boxes, labels = boxes.repeat_interleave(top_k, 1), labels.clamp(min=0).repeat_interleave(top_k, 1)
    centers, cells = centers[points], cells[points]
    sides = side_logits.gather(1, points[..., None].expand(-1, -1, 4 * BINS))
    own_logits = logits.flatten(1).gather(1, points * logits.shape[2] + labels)
    distances = torch.cat([centers - boxes[..., :2], boxes[..., 2:] - centers], -1) / cells
    sums = {
        "loss_box": ((1 - complete_iou(decode_boxes(sides, centers, cells), boxes)) * targets).sum(),
        # Binary cross entropy is softplus(x) - x * target, so the target need not be written out densely.
        "loss_cls": F.softplus(logits).sum() - (own_logits * targets).sum(),
        "loss_dfl": (distribution_focal_loss(sides, distances) * targets).sum(),
    }
    total = targets.sum().clamp(min=1)
    return {name: GAINS[name] * value / total for name, value in sums.items()}
