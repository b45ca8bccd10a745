"""Any model of timm as a detector's backbone."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

from torch import Tensor

from r2mm.errors import UserError
from r2mm.layers.fields import PLAIN
from r2mm.models.parts import Part, check_bands, fix_norms


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, Number | None)


class TimmBackbone(Part):
    """Gives plain NCHW maps. ``SBDet`` normalises its input with ``statistics``, which are those of its weights.

    Args:
        name: One of timm's registered models, with or without its weights' tag.
        pretrained: Fetch those weights when training starts. A checkpoint holds its own.
        out_indices: Of timm's feature maps. The last three mostly have strides 8, 16 and 32.
        norm_eval: Keep the norms' statistics fixed while training.
        options: Numbers and flags for ``timm.create_model``, such as ``drop_path_rate``. Text could name a file.
    """

    group, exact, replayable = PLAIN, False, False

    def __init__(
        self,
        name: str,
        pretrained: bool = False,
        out_indices: Sequence[int] = (-3, -2, -1),
        in_channels: int = 3,
        norm_eval: bool = False,
        **options: Any,
    ) -> None:
        import timm

        super().__init__()
        if not (name.partition(".")[0].isidentifier() and timm.is_model(name)):
            raise UserError(f"TimmBackbone's name must be one of timm.list_models(), not {name!r}")
        if refused := [key for key, value in options.items() if not _is_numeric(value)]:
            raise UserError(
                f"TimmBackbone takes no {', '.join(refused)}; if these are left from the base config's backbone, "
                "add _delete_=True to the backbone"
            )
        self.name, self.pretrained, self.norm_eval = name, pretrained, norm_eval
        self.in_channels = check_bands(in_channels)
        self.options: Any = dict(options, features_only=True, out_indices=tuple(out_indices), in_chans=in_channels)
        self.net = self._create(pretrained=False)
        self.out_channels, self.strides = self.net.feature_info.channels(), tuple(self.net.feature_info.reduction())
        self.gives_nhwc = getattr(self.net, "output_fmt", None) == "NHWC"
        self.statistics = {key: self._for_bands(self.net.pretrained_cfg[key]) for key in ("mean", "std")}

    def _for_bands(self, values: Sequence[float]) -> list[float]:
        return [255 * value for value in (values if len(values) == self.in_channels else [sum(values) / len(values)])]

    def _create(self, pretrained: bool) -> Any:
        import timm

        try:
            return timm.create_model(self.name, pretrained, **self.options)
        except (RuntimeError, TypeError, AssertionError, IndexError, OSError) as error:
            action = "fetch the weights of" if pretrained else "build"
            raise UserError(f"timm cannot {action} {self.name!r}: {str(error).splitlines()[:1] or error!r}") from None

    def init_weights(self) -> None:
        if self.pretrained:
            self.net.load_state_dict(self._create(pretrained=True).state_dict())

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        if self.norm_eval:
            fix_norms(self)
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.permute(0, 3, 1, 2) if self.gives_nhwc else y for y in self.net(x))
