"""Between a head's maps and boxes in the input's pixels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from r2mm.errors import UserError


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


class BoxCoder(ABC):
    """All that a head knows of its kind of box. Boxes are the ``values`` of that kind in ``structures.boxes``.

    ``outputs`` ``(..., channels)`` are the box tower's, at points with ``centers`` ``(..., 2)`` and strides
    ``cells`` ``(..., 1)``. A batch's labels are padded with boxes of zeros, which must give finite numbers.
    """

    COLUMNS: ClassVar[int]
    GAINS: ClassVar[dict[str, float]]  # of each of ``losses``

    @abstractmethod
    def decode(self, outputs: Tensor, centers: Tensor, cells: Tensor) -> Tensor:
        """Boxes ``(..., COLUMNS)``."""

    @abstractmethod
    def overlap(self, labelled: Tensor, predicted: Tensor) -> Tensor:
        """How well boxes that broadcast against each other agree, up to 1."""

    @abstractmethod
    def inside(self, boxes: Tensor, centers: Tensor, least_side: float) -> Tensor:
        """``(N, boxes, points)``: whether each box, with its sides widened to ``least_side``, holds each point."""

    @abstractmethod
    def losses(self, outputs: Tensor, boxes: Tensor, centers: Tensor, cells: Tensor) -> dict[str, Tensor]:
        """Each loss ``(...)`` of each point against its box."""


def refuse_other_keys(config: Mapping, known: Sequence[str], name: str) -> None:
    if unknown := sorted(set(config) - set(known)):
        raise UserError(f"r2mm's heads cannot obey {name}.{unknown[0]}; they take {', '.join(known)}")


def nms_settings(test_cfg: Mapping | None, refuse: bool = True) -> tuple[float, float, int]:
    """``score_thr``, the NMS's overlap and ``max_per_img``. ``refuse=False`` reads any mmdet detector's config."""
    cfg = test_cfg or {}
    cfg = cfg if refuse else cfg.get("rcnn", cfg)
    nms = cfg.get("nms") or {}
    score, iou, limit = cfg.get("score_thr", 0.001), nms.get("iou_threshold", 0.7), cfg.get("max_per_img", 300)
    if refuse:
        refuse_other_keys(cfg, ("score_thr", "nms", "max_per_img"), "test_cfg")
        if nms.get("type", "nms") != "nms":
            raise UserError(f"r2mm's heads cannot obey test_cfg.nms.type={nms['type']!r}; they run 'nms'")
        refuse_other_keys(nms, ("type", "iou_threshold"), "test_cfg.nms")
        for name, value in (("score_thr", score), ("nms.iou_threshold", iou)):
            if not (isinstance(value, int | float) and 0 <= value <= 1):
                raise UserError(f"test_cfg.{name} must be from 0 to 1, not {value!r}")
        if not (isinstance(limit, int) and limit > 0):
            raise UserError(f"test_cfg.max_per_img must be a whole number above 0, not {limit!r}")
    return score, iou, limit
