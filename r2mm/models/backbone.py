"""A stem and four stages as a detector's backbone."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from r2mm.checkpoints.files import load_weights, read_checkpoint
from r2mm.errors import UserError
from r2mm.layers.fields import Group
from r2mm.layers.kernels.recompute import recomputed
from r2mm.models.parts import Part, check_bands, fix_norms
from r2mm.models.r2net import add_drop_path, r2net_trunk


def _check_init_cfg(init_cfg: Mapping, name: str) -> None:
    if not isinstance(init_cfg, Mapping) or init_cfg.get("type") != "Pretrained" or "checkpoint" not in init_cfg:
        raise UserError(f"{name}'s init_cfg must be dict(type='Pretrained', checkpoint=...)")
    if init_cfg["checkpoint"].startswith(("torchvision://", "open-mmlab://", "mmcls://")):
        raise UserError(
            f"{init_cfg['checkpoint']} is not {name}'s weights: "
            "add _delete_=True to the backbone, or set its init_cfg=None"
        )


class R2Net(Part):
    """Gives plain NCHW maps, whose widths are in ``out_channels``.

    Args:
        size: ``'t'``, ``'n'``, ``'s'``, ``'m'`` or ``'x'``.
        out_indices: The stages to return; 0 to 3 have strides 4 to 32. As in mmdet, the finest is first.
        frozen_stages: 0 freezes the stem, 1 the first stage too, and so on; -1 nothing.
        norm_eval: Keep the norms' statistics fixed while training.
        with_cp: Recompute activations in the backward pass, to save memory.
        channels_last: Leave the maps in channels-last memory. Some of mmcv's compiled ops misread it.
        init_cfg: ``dict(type='Pretrained', checkpoint=...)`` takes a classifier's or a detector's checkpoint.
        options: ``equivariance``, ``centered``, ``sigma`` and ``group_order``; see ``Group``.
    """

    BEFORE_OUR_NECK: ClassVar[dict[str, Any]] = dict(out_indices=(1, 2, 3), channels_last=True)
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
        init_cfg: Mapping | None = None,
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
        if init_cfg:
            _check_init_cfg(init_cfg, type(self).__name__)
        self.init_cfg, self.is_random = init_cfg, False
        self.size, self.group, self.in_channels = size, Group(**options), check_bands(in_channels)
        self.exact, self.replayable = self.group.exact, not with_cp
        self.stem, self.stages, channels = self.trunk(size, self.group, in_channels)
        self.has_stride_2 = self.stem.conv.stride == 2
        add_drop_path(self.stages, drop_path_rate)
        self.out_indices = tuple(sorted(set(out_indices)))
        self.out_channels = [channels[i + 1] for i in self.out_indices]
        self.strides = tuple(4 * 2**i for i in self.out_indices)
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval
        self.with_cp, self.channels_last = with_cp, channels_last
        # Stages past the last output would get no gradient, which DDP takes for a fault.
        self.stages[max(out_indices) + 1 :].requires_grad_(False)
        for part in self._frozen_parts():
            part.requires_grad_(False)
        self.train()

    def init_weights(self) -> None:
        self.is_random = True
        if not self.init_cfg:
            return
        source = self.init_cfg["checkpoint"]
        stored = read_checkpoint(source)["state_dict"]
        prefix = self.init_cfg.get("prefix", "backbone").rstrip(".") + "."
        state = {key.removeprefix(prefix): value for key, value in stored.items()}
        state = {key: value for key, value in state.items() if key.startswith(("stem.", "stages."))}
        if (stem := state.get("stem.conv.weight")) is not None and stem.shape[1] == 1:
            channels = self.get_parameter("stem.conv.weight").shape[1]
            state["stem.conv.weight"] = stem.repeat(1, channels, 1, 1) / channels  # the same on grey images
        load_weights(self, state, source)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.is_random &= f"{prefix}stem.conv.weight" not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)

    def rows(self) -> dict[int, nn.Module]:
        rows = {0: self.stem}
        for index, stage in enumerate(self.stages):
            rows |= enumerate(stage.children(), 2 * index + 1)
        return rows

    def _frozen_parts(self) -> list[nn.Module]:
        return [self.stem, *self.stages][: self.frozen_stages + 1]

    def train(self, mode: bool = True) -> "R2Net":
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        if self.norm_eval:
            fix_norms(self)
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        # Checked this late because the runner applies `load_from` after `init_weights`.
        if self.is_random and self.training and (self.frozen_stages >= 0 or self.norm_eval):
            raise UserError(
                "frozen_stages and norm_eval would freeze random weights: give the backbone an init_cfg, "
                "or set frozen_stages=-1 and norm_eval=False"
            )
        stages = [list(stage.children()) for stage in self.stages[: max(self.out_indices) + 1].children()]
        entry = nn.Sequential(self.stem, stages[0].pop(0))
        # Maps at stride 2 are the largest and take little arithmetic, so they are always rebuilt.
        x = recomputed(entry, x, random=False) if self.with_cp or self.has_stride_2 else entry(x)
        maps = []
        for rows in stages:
            for row in rows:
                x = recomputed(row, x) if self.with_cp else row(x)
            maps.append(x)
        return tuple(maps[i] if self.channels_last else maps[i].contiguous() for i in self.out_indices)
