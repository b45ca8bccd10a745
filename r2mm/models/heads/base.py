"""What every head does with its towers: run them, decode their maps and score them against labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.models.heads.assigner import Assigner
from r2mm.models.heads.boxes import BoxCoder, cell_centers, flatten_levels, nms_settings, refuse_other_keys
from r2mm.models.heads.loss import detection_losses
from r2mm.models.parts import Part, stated

CLASS_GAIN = 0.5


class DenseHead(Part):
    """Per level, class logits ``(N, classes, H, W)`` and the maps that its ``CODER`` reads boxes from.

    A kind of tower supplies ``box_layers`` and ``class_tower``. A kind of box supplies ``BOX_TYPE``, ``CODER``,
    ``box_output`` and ``start_boxes``.

    Args:
        class_width: The class towers' channels, which otherwise grow with the classes.
        box_slope: How fast the first side logits fall with distance. At 0, as in YOLOv8, every box starts
            15 cells wide, and short runs spend many of their steps shrinking them. The default is ``BOX_SLOPE``.
        light: Separable and shallower towers, which follow a light neck.
        train_cfg: ``dict(assigner=dict(topk=10, alpha=0.5, beta=6))``.
        test_cfg: ``score_thr``, ``nms=dict(iou_threshold=...)`` and ``max_per_img``.
        losses: Gains, such as ``loss_cls=dict(loss_weight=0.5)``.
    """

    BOX_TYPE: ClassVar[str]
    CODER: ClassVar[BoxCoder]
    BOX_SLOPE: ClassVar[float] = 0.0

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int] | int,
        strides: Sequence[int] = (8, 16, 32),
        class_width: int | None = None,
        box_slope: float | None = None,
        light: bool = False,
        train_cfg: Mapping | None = None,
        test_cfg: Mapping | None = None,
        **losses: Mapping,
    ) -> None:
        super().__init__()
        widths = [in_channels] * len(strides) if isinstance(in_channels, int) else list(in_channels)
        if len(widths) != len(strides):
            raise UserError(f"the head has {len(widths)} in_channels but {len(strides)} strides")
        nms_settings(test_cfg)
        self.num_classes, self.strides, self.test_cfg = num_classes, tuple(strides), test_cfg
        self.assigner, self.gains = Assigner.from_config(train_cfg), self._gains(losses)
        self.light = light
        box_width = max(64, widths[0] // 4)
        class_width = class_width or self.default_class_width(widths[0])
        self.box_towers = nn.ModuleList(
            nn.Sequential(*self.box_layers(width, box_width), self.box_output(box_width)) for width in widths
        )
        self.class_towers = nn.ModuleList(self.class_tower(width, class_width) for width in widths)
        box_slope = self.BOX_SLOPE if box_slope is None else box_slope
        with torch.no_grad():
            for box, classes, stride in zip(self.box_towers, self.class_towers, strides, strict=True):
                self.start_boxes(box[-1], box_slope)  # type: ignore[index]
                # As if a 640 px image held five objects per level.
                classes[-1].bias.fill_(math.log(5 / num_classes / (640 / stride) ** 2))  # type: ignore[index]

    @classmethod
    def following(cls, before: Any) -> dict[str, Any]:
        return stated(before, in_channels="out_channels", strides="strides", light="light")

    def _gains(self, losses: Mapping[str, Mapping]) -> dict[str, float]:
        gains = {"loss_cls": CLASS_GAIN, **self.CODER.GAINS}
        for name, loss in losses.items():
            if name not in gains:
                raise UserError(f"{type(self).__name__} takes no {name}; its losses are {', '.join(gains)}")
            if not (isinstance(loss, Mapping) and isinstance(loss.get("loss_weight"), int | float)):
                raise UserError(f"the head's {name} must be dict(loss_weight=...)")
            refuse_other_keys(loss, ("loss_weight",), name)
            gains[name] = loss["loss_weight"]
        return gains

    def default_class_width(self, in_channels: int) -> int:
        for_classes = min(self.num_classes, 100)
        return max(in_channels // 4, for_classes // 2) if self.light else max(in_channels, for_classes)

    def box_layers(self, in_channels: int, width: int) -> list[nn.Module]:
        """The box tower up to its last layer, ending in ``width`` channels."""
        raise NotImplementedError

    def class_tower(self, in_channels: int, width: int) -> nn.Sequential:
        raise NotImplementedError

    def box_output(self, width: int) -> nn.Module:
        """The box tower's last layer, from ``width`` channels to the coder's."""
        raise NotImplementedError

    def start_boxes(self, output: Any, slope: float) -> None:
        """Set the first biases of a ``box_output``."""
        raise NotImplementedError

    def forward(self, maps: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if len(maps) != len(self.strides):
            raise UserError(f"the head has strides {self.strides} but the neck gives {len(maps)} maps")
        return (
            [tower(x) for tower, x in zip(self.class_towers, maps, strict=True)],
            [tower(x) for tower, x in zip(self.box_towers, maps, strict=True)],
        )

    def decode(self, class_maps: Sequence[Tensor], box_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """A box ``(N, points, columns)`` and class scores ``(N, points, classes)`` for every point."""
        boxes = self.CODER.decode(flatten_levels(box_maps), *cell_centers(box_maps, self.strides))
        return boxes, flatten_levels(class_maps).sigmoid()

    def losses(
        self, class_maps: Sequence[Tensor], box_maps: Sequence[Tensor], boxes: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """The losses per unit of target. ``boxes`` and ``labels`` are those of ``pad_targets``."""
        if boxes.shape[2] != self.CODER.COLUMNS:
            raise UserError(
                f"{type(self).__name__} learns {self.BOX_TYPE} boxes of {self.CODER.COLUMNS} numbers, "
                f"but the pipeline gives {boxes.shape[2]}"
            )
        with torch.autocast(boxes.device.type, enabled=False):
            losses = detection_losses(self.CODER, self.assigner, class_maps, box_maps, self.strides, boxes, labels)
        return {name: self.gains[name] * value for name, value in losses.items()}
