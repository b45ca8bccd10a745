"""A backbone, a neck and a head as one network, from images to a box and scores per point."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.models.backbone import R2Net
from r2mm.models.heads.boxes import decode
from r2mm.models.heads.towers import SBDetExactHead, SBDetHead
from r2mm.models.neck import SBDetNeck
from r2mm.models.yolov8 import YOLOv8Backbone, YOLOv8Neck

PARTS = {part.__name__: part for part in (R2Net, SBDetNeck, SBDetHead, SBDetExactHead, YOLOv8Backbone, YOLOv8Neck)}
Config = Mapping[str, Any]


def build_part(config: Config) -> nn.Module:
    return PARTS[config["type"]](**{key: value for key, value in config.items() if key not in ("type", "init_cfg")})


def assemble(
    backbone: Config, neck: Config, bbox_head: Config, build: Callable[[Config], Any] = build_part
) -> tuple[nn.Module, nn.Module, nn.Module]:
    """Build the parts. Our necks follow the backbone's size and options, and the head the neck's widths."""
    if neck["type"] not in PARTS:
        return build(backbone), build(neck), build(bbox_head)
    if backbone["type"] not in PARTS:
        raise UserError(f"{neck['type']} works on fields, which {backbone['type']} does not give: use an FPN")
    trunk = build({"out_indices": (1, 2, 3), "channels_last": True, **backbone})
    if bbox_head["type"] == "SBDetExactHead" and trunk.group.order != 4:
        raise UserError("SBDetExactHead needs group convolutions with group_order=4")
    pyramid = build({"size": trunk.size, "with_cp": trunk.with_cp, **vars(trunk.group), **neck})
    return trunk, pyramid, build({"in_channels": pyramid.out_channels, **bbox_head})


class DenseDetector(nn.Module):
    """Has the state dict of mmdet's single-stage detectors, and needs no OpenMMLab package."""

    def __init__(self, backbone: nn.Module, neck: nn.Module, bbox_head: Any) -> None:
        super().__init__()
        self.backbone, self.neck, self.bbox_head = backbone, neck, bbox_head

    def rows(self) -> dict[int, nn.Module]:
        """The parts by their row in the paper's Table 7. Concatenations are inside the blocks after them."""
        backbone: Any = self.backbone
        neck: Any = self.neck
        rows = dict(enumerate([backbone.stem, *(row for stage in backbone.stages for row in stage), neck.pool]))
        for i in range(2):
            rows |= {10 + 3 * i: neck.up[i], 12 + 3 * i: neck.top_down[i]}
            rows |= {16 + 3 * i: neck.down[i], 18 + 3 * i: neck.bottom_up[i]}
        return dict(sorted({**rows, **dict(enumerate([*neck.transfer, self.bbox_head], 22))}.items()))

    def maps(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return self.bbox_head(self.neck(self.backbone(images)))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """RGB / 255 to boxes ``(N, points, 4)`` and scores ``(N, points, classes)``, before NMS."""
        return decode(*self.maps(images), self.bbox_head.strides)


def sbdet(size: str = "n", num_classes: int = 80, exact: bool = False, **options: Any) -> DenseDetector:
    """SBDet with fresh weights."""
    backbone = dict(type="R2Net", size=size, **options)
    if exact:
        backbone.update(equivariance="strict", centered=True)
    head = dict(type="SBDetExactHead" if exact else "SBDetHead", num_classes=num_classes)
    return DenseDetector(*assemble(backbone, dict(type="SBDetNeck"), head))
