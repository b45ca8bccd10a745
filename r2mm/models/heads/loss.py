"""The class loss and a coder's box losses, at the points that the assigner picks."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from r2mm.models.heads.assigner import Assigner
from r2mm.models.heads.boxes import BoxCoder, cell_centers, flatten_levels


def pad_targets(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> dict[str, Tensor]:
    """Per-image boxes and labels as ``(N, boxes, columns)`` and ``(N, boxes)``, with label -1 for padding."""
    # The extra image makes a batch with no boxes one box wide.
    return {
        "boxes": pad_sequence([*boxes, boxes[0].new_zeros(1, boxes[0].shape[1])], batch_first=True)[:-1],
        "labels": pad_sequence([*labels, labels[0].new_zeros(1)], batch_first=True, padding_value=-1)[:-1],
    }


def detection_losses(
    coder: BoxCoder,
    assigner: Assigner,
    class_maps: Sequence[Tensor],
    box_maps: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    labels: Tensor,
) -> dict[str, Tensor]:
    """The losses per unit of target, before their gains. ``boxes`` and ``labels`` are those of ``pad_targets``."""
    logits, outputs = flatten_levels(class_maps), flatten_levels(box_maps)
    centers, cells = cell_centers(box_maps, strides)
    predicted = coder.decode(outputs.detach(), centers, cells)
    points, targets = assigner(coder, logits, predicted, centers, boxes, labels, min(strides))
    top_k = points.shape[2]

    # From here on, only the candidates are looked at: one row each.
    points, targets = points.flatten(1), targets.flatten(1)
    boxes, labels = boxes.repeat_interleave(top_k, 1), labels.clamp(min=0).repeat_interleave(top_k, 1)
    outputs = outputs.gather(1, points[..., None].expand(-1, -1, outputs.shape[2]))
    own_logits = logits.flatten(1).gather(1, points * logits.shape[2] + labels)
    of_boxes = coder.losses(outputs, boxes, centers[points], cells[points])
    sums = {name: (values * targets).sum() for name, values in of_boxes.items()}
    # Binary cross entropy is softplus(x) - x * target, so the target need not be written out densely.
    sums["loss_cls"] = F.softplus(logits).sum() - (own_logits * targets).sum()
    total = targets.sum().clamp(min=1)
    return {name: sums[name] / total for name in sorted(sums)}
