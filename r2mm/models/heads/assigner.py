"""Task-aligned assignment, for a whole batch at once and with no wait for the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from r2mm.errors import UserError
from r2mm.models.heads.boxes import BoxCoder, refuse_other_keys

PAIRS_AT_ONCE = 2**24  # of a box and a point; this bounds memory in dense images


class Assignment(NamedTuple):
    """Each box's candidate points, as ``(N, boxes, top_k)``. A point has a positive target at most once."""

    points: Tensor
    targets: Tensor


def _settle_claims(points: Tensor, metric: Tensor, overlap: Tensor, count: int) -> Assignment:
    def is_highest_claim(values: Tensor) -> Tensor:
        best = values.new_zeros(len(values), count).scatter_reduce_(1, points.flatten(1), values.flatten(1), "amax")
        return (values == best.gather(1, points.flatten(1)).view_as(values)) & (values > 0)

    # A point claimed twice goes to the higher overlap, and between equals to the later box.
    rank = torch.arange(1, points.shape[1] + 1, device=points.device)[:, None]
    won = is_highest_claim(is_highest_claim(overlap * (metric > 0)) * rank)
    metric, overlap = metric * won, overlap * won
    best_metric = metric.amax(2, keepdim=True).clamp(min=torch.finfo(metric.dtype).tiny)
    return Assignment(points, metric / best_metric * overlap.amax(2, keepdim=True))


@dataclass(frozen=True)
class Assigner:
    """Gives each box the ``topk`` points inside it by ``score^alpha × overlap^beta``."""

    topk: int = 10
    alpha: float = 0.5
    beta: float = 6.0

    @classmethod
    def from_config(cls, train_cfg: Mapping | None) -> "Assigner":
        refuse_other_keys(train_cfg or {}, ("assigner",), "train_cfg")
        settings = dict((train_cfg or {}).get("assigner") or {})
        if (kind := settings.pop("type", "TaskAlignedAssigner")) != "TaskAlignedAssigner":
            raise UserError(f"r2mm's heads cannot obey train_cfg.assigner.type={kind!r}; theirs is task-aligned")
        refuse_other_keys(settings, ("topk", "alpha", "beta"), "train_cfg.assigner")
        for name, value in settings.items():
            if not (isinstance(value, int if name == "topk" else int | float) and value > 0):
                raise UserError(f"train_cfg.assigner.{name} cannot be {value!r}")
        return cls(**settings)

    @torch.no_grad()
    def __call__(
        self,
        coder: BoxCoder,
        logits: Tensor,
        predicted: Tensor,
        centers: Tensor,
        boxes: Tensor,
        labels: Tensor,
        cell: float,
    ) -> Assignment:
        """Assign the points of a batch.

        Args:
            coder: Supplies ``overlap`` and ``inside``.
            logits: ``(N, points, classes)``.
            predicted: ``(N, points, columns)``.
            centers: ``(points, 2)``.
            boxes: ``(N, boxes, columns)``.
            labels: ``(N, boxes)``, with -1 for padding.
            cell: The finest stride.
        """
        images, count = logits.shape[:2]
        scores = logits.sigmoid().pow_(self.alpha).transpose(1, 2)
        predicted = predicted.transpose(1, 2).contiguous().transpose(1, 2)  # each coordinate in one run

        def candidates(boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # A box smaller than a cell would otherwise hold no point, and never be learned.
            inside = coder.inside(boxes, centers, cell + 2e-3) & (labels[..., None] >= 0)
            overlap = coder.overlap(boxes[:, :, None], predicted[:, None]).clamp_(min=0).mul_(inside)
            own_class = scores.gather(1, labels.clamp(min=0)[..., None].expand_as(overlap))
            # Squares and cubes have fast kernels.
            metric, points = own_class.mul_(overlap.square().pow_(self.beta / 2)).topk(min(self.topk, count), 2)
            return points, metric, overlap.gather(2, points)

        step = max(PAIRS_AT_ONCE // (images * count), 1)
        parts = map(candidates, boxes.split(step, 1), labels.split(step, 1))
        points, metric, overlap = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
        return _settle_claims(points, metric, overlap, count)
