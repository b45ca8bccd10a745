"""Oriented boxes, coded with no angle, so with no boundary to jump at.

For a box ``w`` by ``h`` cells at the angle θ, a point gives seven numbers:

    x, y                              the centre's offset, in cells    turns with the image
    a + ib = ½ ln(w / h) · exp(2iθ)   the stretch                      changes sign at a quarter turn
    s = ½ ln(wh)                      the size                         stays
    c + id = exp(4iθ)                 the sides' directions            stays

The first five are the box's Gaussian. That of a square is round, so only the last two give it an angle.
"""

import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from r2mm.models.heads.boxes import BoxCoder
from r2mm.models.heads.towers import SBDetExactHead, SBDetHead
from r2mm.models.heads.upright import BINS

OUTPUTS = 7
LOG_LIMIT = 6.0  # of the size and the stretch: it keeps a covariance's determinant within float32
THINNEST = 0.5  # pixels; a label with no width has no Gaussian
TWIST = 0.015  # gives a square that is turned by 45° about its true IoU, 0.71


class Gaussian(NamedTuple):
    """A box's mean, and 12 times its covariance as ``[[t + u, v], [v, t - u]]``, whose determinant is ``area²``."""

    x: Tensor
    y: Tensor
    t: Tensor
    u: Tensor
    v: Tensor
    area: Tensor

    @classmethod
    def of_boxes(cls, boxes: Tensor) -> "Gaussian":
        x, y, w, h, angle = boxes.unbind(-1)
        w, h = w.clamp(min=THINNEST), h.clamp(min=THINNEST)
        gap = (w * w - h * h) / 2
        return cls(x, y, (w * w + h * h) / 2, gap * (2 * angle).cos(), gap * (2 * angle).sin(), w * h)

    @classmethod
    def of_outputs(cls, outputs: Tensor, centers: Tensor, cells: Tensor) -> "Gaussian":
        x, y = (centers + outputs[..., :2] * cells).unbind(-1)
        a, b, size = outputs[..., 2:5].unbind(-1)
        area = (size.clamp(-LOG_LIMIT, LOG_LIMIT).exp() * cells[..., 0]).square()
        stretch = (a * a + b * b + 1e-12).sqrt()
        log_aspect = 2 * stretch.clamp(max=LOG_LIMIT)
        gap = area * log_aspect.sinh() / stretch
        return cls(x, y, area * log_aspect.cosh(), gap * a, gap * b, area)


def bhattacharyya(p: Gaussian, q: Gaussian) -> Tensor:
    """The distance of Gaussians that broadcast against each other. ProbIoU is ``1 - sqrt(1 - exp(-distance))``."""
    x, y, t, u, v = p.x - q.x, p.y - q.y, p.t + q.t, p.u + q.u, p.v + q.v
    across, down, least = t + u, t - u, 4 * p.area * q.area
    determinant = (across * down - v * v).maximum(least)  # rounding can take that of thin boxes lower
    apart = (down * x * x + across * y * y - 2 * v * x * y).clamp(min=0)
    return 3 * apart / determinant + (determinant / least).log() / 2


def _directions(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (4 * boxes[..., 4]).cos(), (4 * boxes[..., 4]).sin()


class OrientedCoder(BoxCoder):
    """Boxes are the centre, the long side, the short side, and the long side's angle in [−π/2, π/2)."""

    COLUMNS = 5
    # Near a match, these pull about as hard as 7.5 × (1 − IoU) does on upright boxes.
    GAINS: ClassVar[dict[str, float]] = {"loss_box": 15.0, "loss_angle": 1.5}

    def decode(self, outputs: Tensor, centers: Tensor, cells: Tensor) -> Tensor:
        a, b, size, c, d = outputs[..., 2:].split(1, -1)
        # The longer a box is, the more say its stretch has.
        c, d = c + 4 * (a * a - b * b), d + 8 * a * b
        axis = torch.atan2(d, torch.where(c == 0, 1e-30, c)) / 4  # ONNX's atan2 divides
        # Where the axis jumps by 90°, the stretch along it changes sign, and the box is the same.
        stretch = a * (2 * axis).cos() + b * (2 * axis).sin()
        sides = torch.cat([size + stretch.abs(), size - stretch.abs()], -1).clamp(-LOG_LIMIT, LOG_LIMIT).exp()
        quarter = math.pi / 2 - torch.finfo(outputs.dtype).eps  # float32's own π/2 is out of range
        angle = torch.where(stretch < 0, torch.where(axis < 0, axis + quarter, axis - quarter), axis)
        return torch.cat([centers + outputs[..., :2] * cells, sides * cells, angle], -1)

    def overlap(self, labelled: Tensor, predicted: Tensor) -> Tensor:
        """Falls about as IoU does, which scores are to predict. ProbIoU falls half as fast, and passes any square."""
        (c, d), (other_c, other_d) = _directions(labelled), _directions(predicted)
        distance = bhattacharyya(Gaussian.of_boxes(labelled), Gaussian.of_boxes(predicted))
        distance += TWIST / 2 * ((c - other_c).square() + (d - other_d).square())
        # Unlike an exponential, this never rounds to 0, which would leave a thin box with no point.
        return distance.sqrt_().mul_(0.5).add_(1).square_().pow_(-2)

    def inside(self, boxes: Tensor, centers: Tensor, least_side: float) -> Tensor:
        x, y, w, h, angle = boxes[..., None].unbind(-2)
        x, y, cos, sin = centers[:, 0] - x, centers[:, 1] - y, angle.cos(), angle.sin()
        least = least_side * math.sqrt(2)  # at a slant, a smaller square can lie between the points
        along, across = (x * cos + y * sin).abs_(), (y * cos - x * sin).abs_()
        return (along < w.clamp(min=least) / 2) & (across < h.clamp(min=least) / 2)

    def losses(self, outputs: Tensor, boxes: Tensor, centers: Tensor, cells: Tensor) -> dict[str, Tensor]:
        """Both grow as the error, not as its square, so they still pull on a box that is nearly right."""
        distance = bhattacharyya(Gaussian.of_outputs(outputs, centers, cells), Gaussian.of_boxes(boxes))
        twist = (outputs[..., 5:] - torch.stack(_directions(boxes), -1)).square().sum(-1)
        return {"loss_box": (distance + 1e-5).sqrt().log1p(), "loss_angle": (twist + 1e-4).sqrt()}


class OrientedOutput(nn.Module):
    """A 1×1 convolution from fields of order 4 to the seven numbers, each of which turns as it must.

    Orientations 0 to 3 are left, bottom, right and top. Each number reads them in one pattern.
    """

    patterns: Tensor

    def __init__(self, in_fields: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(4 * in_fields)  # nn.Conv2d's default
        self.weight = nn.Parameter(torch.empty(OUTPUTS, in_fields).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(3))  # only what stays under a turn may have one
        right, down, alternating, alike = torch.tensor([[-1.0, 0, 1, 0], [0, 1, 0, -1], [1, -1, 1, -1], [1, 1, 1, 1]])
        patterns = torch.eye(OUTPUTS)[..., None] * torch.stack([right, right, *[alternating] * 2, *[alike] * 3])
        patterns[1, 0], patterns[0, 1] = down, -down  # the offset's two weights are one complex number
        self.register_buffer("patterns", patterns, persistent=False)

    def filter_and_bias(self) -> tuple[Tensor, Tensor]:
        weight = torch.einsum("owg,wc->ogc", self.patterns, self.weight)
        return weight.reshape(OUTPUTS, -1, 1, 1), F.pad(self.bias, (OUTPUTS - 3, 0))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, *self.filter_and_bias())


class SBDetOrientedHead(SBDetHead):
    """``SBDetHead``'s towers, and oriented boxes."""

    BOX_TYPE = "oriented"
    CODER = OrientedCoder()
    BOX_SLOPE = 0.55  # squares of 2.7 cells

    def box_output(self, width: int) -> nn.Module:
        return nn.Conv2d(width, OUTPUTS, 1)

    def start_boxes(self, output: Any, slope: float) -> None:
        """Squares, as wide as the upright head's at this slope."""
        bins = torch.arange(BINS)
        output.bias.zero_()
        output.bias[-3] = (2 * ((-slope * bins.float()).softmax(0) * bins).sum()).log().clamp(min=-LOG_LIMIT / 2)


class SBDetExactOrientedHead(SBDetOrientedHead, SBDetExactHead):
    """``SBDetExactHead``'s towers, and oriented boxes whose corners turn exactly with the image."""

    def box_output(self, width: int) -> nn.Module:
        return OrientedOutput(width // 4)
