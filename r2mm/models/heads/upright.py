"""Upright boxes as YOLOv8 codes them: a distribution over the distance to each side, in cells."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from r2mm.models.heads.boxes import BoxCoder

BINS = 16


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


def distribution_focal_loss(side_logits: Tensor, distances: Tensor) -> Tensor:
    """Cross entropy against the two bins around each distance ``(..., 4)``, averaged over the sides."""
    bins = torch.arange(BINS, device=distances.device)
    shares = (1 - (distances.clamp(0, BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * side_logits.unflatten(-1, (4, BINS)).log_softmax(-1)).sum(-1).mean(-1)


class UprightCoder(BoxCoder):
    """Outputs are ``4 * BINS`` logits, for the left, top, right and bottom sides. Boxes are xyxy."""

    COLUMNS = 4
    GAINS: ClassVar[dict[str, float]] = {"loss_box": 7.5, "loss_dfl": 1.5}

    def decode(self, outputs: Tensor, centers: Tensor, cells: Tensor) -> Tensor:
        bins = torch.arange(BINS, device=outputs.device, dtype=outputs.dtype)
        distances = (outputs.reshape(*outputs.shape[:-1], 4, BINS).softmax(-1) * bins).sum(-1) * cells
        return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)

    def overlap(self, labelled: Tensor, predicted: Tensor) -> Tensor:
        return complete_iou(labelled, predicted)

    def inside(self, boxes: Tensor, centers: Tensor, least_side: float) -> Tensor:
        middle = (boxes[..., :2] + boxes[..., 2:]) / 2
        reach = (boxes[..., 2:] - boxes[..., :2]).clamp(min=least_side) / 2
        x, y = ((centers[:, i] - middle[..., i, None]).abs() < reach[..., i, None] for i in range(2))
        return x & y

    def losses(self, outputs: Tensor, boxes: Tensor, centers: Tensor, cells: Tensor) -> dict[str, Tensor]:
        distances = torch.cat([centers - boxes[..., :2], boxes[..., 2:] - centers], -1) / cells
        return {
            "loss_box": 1 - complete_iou(self.decode(outputs, centers, cells), boxes),
            "loss_dfl": distribution_focal_loss(outputs, distances),
        }
