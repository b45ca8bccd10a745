"""A stem and four stages as a detector's backbone."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from r2mm.errors import UserError
from r2mm.layers.fields import Group
from r2mm.layers.kernels.recompute import recomputed
from r2mm.models.base import add_drop_path
from r2mm.models.r2net import r2net_trunk


class R2Net(nn.Module):
    """Gives plain NCHW maps, whose widths are in ``out_channels``.

    Args:
        size: ``'n'``, ``'s'``, ``'m'`` or ``'x'``.
        out_indices: The stages to return; 0 to 3 have strides 4 to 32.
        frozen_stages: 0 freezes the stem, 1 the first stage too, and so on; -1 nothing.
        norm_eval: Keep the norms' statistics fixed while training.
        with_cp: Recompute activations in the backward pass, to save memory.
        channels_last: Leave the maps in channels-last memory. Some of mmcv's compiled ops misread it.
        options: ``equivariance``, ``centered``, ``sigma`` and ``group_order``; see ``Group``.
    """

    trunk: ClassVar[Any] = staticmethod(r2net_trunk)

    def __init__(
        self,
        size: str = "n",
        in_channels: int = 3,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        drop_path_rate: float = 0.0,
        channels_last: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(set(options) - set(vars(Group()))):
            raise UserError(
                f"{type(self).__name__} takes no {', '.join(unknown)}; if these are left from the base "
                "config's backbone, add _delete_=True to the backbone"
            )
        if not out_indices or not set(out_indices) <= {0, 1, 2, 3}:
            raise UserError(f"out_indices must be among 0, 1, 2 and 3, not {out_indices}")
        self.size, self.group = size, Group(**options)
        self.stem, self.stages, channels = self.trunk(size, self.group, in_channels)
        add_drop_path(self.stages, drop_path_rate)
        self.out_indices = tuple(out_indices)
        self.out_channels = [channels[i + 1] for i in out_indices]
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval
        self.with_cp, self.channels_last = with_cp, channels_last
        # Stages past the last output would get no gradient, which DDP takes for a fault.
        self.stages[max(out_indices) + 1 :].requires_grad_(False)
        for part in self._frozen_parts():
            part.requires_grad_(False)
        self.train()

    def _frozen_parts(self) -> list[nn.Module]:
        return [self.stem, *self.stages][: self.frozen_stages + 1]

    def train(self, mode: bool = True) -> "R2Net":
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        for module in self.modules():
            if self.norm_eval and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        rows = [row for stage in self.stages[: max(self.out_indices) + 1].children() for row in stage.children()]
        # The first two rows have the largest maps and little arithmetic, so they are always rebuilt.
        x = recomputed(nn.Sequential(self.stem, rows[0]), x, random=False)
        maps = []
        for row in rows[1:]:
            x = recomputed(row, x) if self.with_cp else row(x)
            maps.append(x)
        return tuple(maps[2 * i] if self.channels_last else maps[2 * i].contiguous() for i in self.out_indices)
