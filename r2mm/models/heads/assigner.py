"""Task-aligned assignment, for a whole batch at once and with no wait for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

PAIRS_AT_ONCE = 2**24  # of a box and a point; this bounds memory in dense images


def complete_iou(a: Tensor, b: Tensor, eps: float = 1e-7) -> Tensor:
    """CIoU of xyxy boxes, which broadcast against each other."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    aw, ah, bw, bh = ax2 - ax1, ay2 - ay1 + eps, bx2 - bx1, by2 - by1 + eps
    shared_w, shared_h = ax2.minimum(bx2) - ax1.maximum(bx1), ay2.minimum(by2) - ay1.maximum(by1)
    shared = shared_w.clamp(min=0) * shared_h.clamp(min=0)
    iou = shared / (aw * ah + eps + bw * bh - shared)
    diagonal = (aw + eps + bw - shared_w).square() + (ah + bh - shared_h).square()
    offset = (((ax1 + ax2) - (bx1 + bx2)).square() + ((ay1 + ay2) - (by1 + by2)).square()) / 4
    aspect = (torch.atan(aw / ah) - torch.atan(bw / bh)).square() * (4 / math.pi**2)
    return iou - offset / diagonal - aspect * (aspect / (aspect - iou + (1 + eps))).detach()


class Assignment(NamedTuple):
    """Each box's candidate points, as ``(N, boxes, top_k)``. A point has a positive target at most once."""

    points: Tensor
    targets: Tensor


def _candidates(
    scores: Tensor, predicted: Tensor, centers: Tensor, boxes: Tensor, labels: Tensor, top_k: int, cell: float
) -> tuple[Tensor, Tensor, Tensor]:
    middle, half = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 2
    # A box smaller than a cell would otherwise hold no point, and never be learned.
    reach = torch.where(labels[..., None] >= 0, half.clamp(min=cell / 2 + 1e-3), -1.0)
    x, y = ((centers[:, i] - middle[..., i, None]).abs() < reach[..., i, None] for i in range(2))
    overlap = complete_iou(boxes[:, :, None], predicted[:, None]).clamp_(min=0).mul_(x & y)
    own_class = scores.gather(1, labels.clamp(min=0)[..., None].expand_as(overlap))
    metric, points = own_class.mul_(overlap.square().pow_(3)).topk(top_k, 2)
    return points, metric, overlap.gather(2, points)


@torch.no_grad()
def assign(
    logits: Tensor, predicted: Tensor, centers: Tensor, boxes: Tensor, labels: Tensor, cell: float, top_k: int = 10
) -> Assignment:
    """Give each box the ``top_k`` points inside it by ``score^0.5 × CIoU^6``.

    Args:
        logits: ``(N, points, classes)``.
        predicted: ``(N, points, 4)``.
        centers: ``(points, 2)``.
        boxes: ``(N, boxes, 4)``.
        labels: ``(N, boxes)``, with -1 for padding.
        cell: The finest stride.
    """
    images, count = logits.shape[:2]
    scores = logits.sigmoid().sqrt_().transpose(1, 2)
    predicted = predicted.transpose(1, 2).contiguous().transpose(1, 2)  # each coordinate in one run
    step = max(PAIRS_AT_ONCE // (images * count), 1)
    parts = [
        _candidates(scores, predicted, centers, some, their_labels, min(top_k, count), cell)
        for some, their_labels in zip(boxes.split(step, 1), labels.split(step, 1), strict=True)
    ]
    points, metric, overlap = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))

    def is_highest_claim(values: Tensor) -> Tensor:
        best = values.new_zeros(images, count).scatter_reduce_(1, points.flatten(1), values.flatten(1), "amax")
        return (values == best.gather(1, points.flatten(1)).view_as(values)) & (values > 0)

    # A point claimed twice goes to the higher CIoU, and between equals to the later box.
    rank = torch.arange(1, boxes.shape[1] + 1, device=boxes.device)[:, None]
    won = is_highest_claim(is_highest_claim(overlap * (metric > 0)) * rank)
    metric, overlap = metric * won, overlap * won
    best_metric = metric.amax(2, keepdim=True).clamp(min=torch.finfo(metric.dtype).tiny)
    return Assignment(points, metric / best_metric * overlap.amax(2, keepdim=True))
