"""A backbone, a neck and a head as one network, from images to a box and scores per point."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.models.backbone import R2Net
from r2mm.models.heads.oriented import SBDetExactOrientedHead, SBDetOrientedHead
from r2mm.models.heads.towers import SBDetExactHead, SBDetHead
from r2mm.models.neck import SBDetNeck
from r2mm.models.normalization import Normalization, normalization_for
from r2mm.models.parts import Part
from r2mm.models.timm_backbone import TimmBackbone
from r2mm.models.yolov8 import YOLOv8Backbone, YOLOv8Neck

BACKBONES = (R2Net, YOLOv8Backbone, TimmBackbone)
NECKS = (SBDetNeck, YOLOv8Neck)
HEADS = (SBDetHead, SBDetExactHead, SBDetOrientedHead, SBDetExactOrientedHead)
PARTS: dict[str, type[Part]] = {part.__name__: part for part in (*BACKBONES, *NECKS, *HEADS)}
MODEL_KEYS = ("type", "backbone", "neck", "bbox_head", "data_preprocessor", "train_cfg", "test_cfg", "init_cfg")
Config = Mapping[str, Any]


def _class_of(config: Config) -> type[Part] | None:
    return PARTS.get(str(config.get("type")).removeprefix("mmdet."))


def for_box_type(head_type: str, box_type: str) -> str:
    """The name of the head that has this one's towers and learns that kind of box."""
    given = _class_of({"type": head_type})
    if given not in HEADS and box_type == "upright":  # as are all of mmdet's own
        return head_type
    for head in HEADS:
        if box_type == head.BOX_TYPE and head.class_tower is getattr(given, "class_tower", None):
            return head.__name__
    raise UserError(f"{head_type} cannot learn {box_type} boxes: use an SBDet config, or --boxes upright")


def build_part(config: Config) -> nn.Module:
    if not (part := _class_of(config)):
        raise UserError(f"{config.get('type')!r} is none of r2mm's own parts, which are {', '.join(PARTS)}")
    arguments = {key: value for key, value in config.items() if key not in ("type", "_scope_")}
    try:
        inspect.signature(part).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{part.__name__}: {error}") from None
    return part(**arguments)


class DenseDetector(nn.Module):
    """Has the state dict of mmdet's single-stage detectors, and needs no OpenMMLab package.

    Attributes:
        exact: Whether its boxes turn exactly with the image.
        box_type: ``'upright'`` or ``'oriented'``.
        multiple: What the input's sides must be multiples of.
    """

    def __init__(
        self, backbone: Any, neck: Any, bbox_head: Any, normalize: Normalization | None = None, multiple: int = 32
    ) -> None:
        super().__init__()
        self.normalize = normalize or Normalization(getattr(backbone, "in_channels", 3))
        self.backbone, self.neck, self.bbox_head = backbone, neck, bbox_head
        self.exact = all(getattr(part, "exact", False) for part in (backbone, neck, bbox_head))
        self.box_type: str = bbox_head.BOX_TYPE
        self.multiple = math.lcm(multiple, *(neck.strides if isinstance(neck, Part) else ()))

    def rows(self) -> dict[int, nn.Module]:
        """The parts by their row in the paper's Table 7. Another library's backbone or neck is one row."""
        backbone = self.backbone.rows() if hasattr(self.backbone, "rows") else {0: self.backbone}
        neck = self.neck.rows() if hasattr(self.neck, "rows") else {9: self.neck}
        return dict(sorted({**backbone, **neck, 25: self.bbox_head}.items()))

    def maps(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return self.bbox_head(self.neck(self.backbone(self.normalize(images))))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From images in 0..1 (RGB or bands): boxes ``(N, points, columns)`` and scores ``(N, points, classes)``."""
        return self.bbox_head.decode(*self.maps(images))


def _head_config(model: Config) -> dict[str, Any]:
    """As in mmdet, the head is given the model's ``train_cfg`` and ``test_cfg``."""
    head = dict(model["bbox_head"])
    for key in ("train_cfg", "test_cfg"):
        if head.get(key) and model.get(key) and head[key] != model[key]:
            raise UserError(f"model.bbox_head.{key} and model.{key} differ: set model.{key} alone")
        head[key] = model.get(key) or head.get(key)
    return head


def build_detector(model_cfg: Config, build: Callable[[Config], Any] = build_part) -> DenseDetector:
    """The network of an ``SBDet`` config. ``build`` makes each part, once the defaults of ours are filled in."""
    if unknown := sorted(set(model_cfg) - {*MODEL_KEYS, "_scope_"}):
        raise UserError(f"SBDet takes no {', '.join(unknown)}")
    if missing := [key for key in ("backbone", "neck", "bbox_head") if not model_cfg.get(key)]:
        raise UserError(f"SBDet needs a {missing[0]}")

    def after(before: nn.Module, config: Config) -> Any:
        return build({**(_class_of(config) or Part).following(before), **config})

    defaults = (_class_of(model_cfg["backbone"]) or Part).BEFORE_OUR_NECK if _class_of(model_cfg["neck"]) else {}
    backbone = build({**defaults, **model_cfg["backbone"]})
    neck = after(backbone, model_cfg["neck"])
    head = after(neck, _head_config(model_cfg))
    if not hasattr(head, "BOX_TYPE"):
        raise UserError(f"SBDet needs one of r2mm's heads: put {type(head).__name__} in a SingleStageDetector")
    if isinstance(neck, Part) and head.strides != neck.strides:
        raise UserError(f"the head has strides {head.strides}, but the neck's maps have {neck.strides}")
    preprocessor = model_cfg.get("data_preprocessor") or {}
    channels = model_cfg["backbone"].get("in_channels", 3)
    normalize = normalization_for(preprocessor, channels, getattr(backbone, "statistics", None))
    return DenseDetector(backbone, neck, head, normalize, math.lcm(32, preprocessor.get("pad_size_divisor") or 1))


def sbdet(size: str = "n", num_classes: int = 80, exact: bool = False, **options: Any) -> DenseDetector:
    """SBDet with fresh weights."""
    backbone = dict(type="R2Net", size=size, **options)
    if exact:
        backbone.update(equivariance="strict", centered=True)
    head = dict(type="SBDetExactHead" if exact else "SBDetHead", num_classes=num_classes)
    return build_detector(dict(backbone=backbone, neck=dict(type="SBDetNeck"), bbox_head=head))
