"""Fine-tuning: start from a checkpoint, and keep all of it but the class layer."""

import copy
from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine import Config
from torch import nn

from r2mm.checkpoints.files import State, load_weights
from r2mm.errors import UserError
from r2mm.inference.loading import card_of
from r2mm.models.classifiers.base import resolve_strides
from r2mm.openmmlab.configs import of_type, set_num_classes


def keep_class_width(cfg: Config, state: State) -> None:
    """Our class towers are wider for more classes; give them the checkpoint's width, so that they load."""
    for head in of_type(cfg.model, "SBDetHead", "SBDetExactHead"):
        if (scale := state.get("bbox_head.class_towers.0.0.norm.bn.weight")) is not None:
            head.setdefault("class_width", len(scale))


def _class_layer(model: nn.Module, model_cfg: Any, classes: int) -> list[str]:
    """The tensors whose shape depends on the number of classes, whatever the model calls them."""
    other_cfg = copy.deepcopy(model_cfg)
    set_num_classes(other_cfg, classes + 1)
    other = MODELS.build(other_cfg).state_dict()
    return [key for key, tensor in model.state_dict().items() if tensor.shape != other[key].shape]


def _weightless_options(model: Any) -> dict[str, Any]:
    """The options that change a network and leave no trace in its tensors' shapes."""
    options = model.get("backbone") or model.get("options") or {}
    strides = options.get("strides") if "name" in model else None
    resolved = resolve_strides(strides, options.get("small_input", False))
    return dict(centered=bool(options.get("centered")), strides=resolved)


def start_from(model: nn.Module, model_cfg: Any, classes: Sequence[str], checkpoint: dict, source: str) -> str:
    """Load the weights, and say what was kept."""
    card, state = card_of(checkpoint, source), checkpoint["state_dict"]
    if card and (theirs := _weightless_options(card.model)) != (ours := _weightless_options(model_cfg)):
        raise UserError(f"{source} is of another architecture: it has {theirs}, and the config has {ours}")
    known = card.classes if card else checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes", ())
    if list(known) == list(classes):
        load_weights(model, state, source)
        return f"starting from all the weights of {source}"
    own, fresh = model.state_dict(), _class_layer(model, model_cfg, len(classes))
    load_weights(model, state | {key: own[key] for key in fresh if key in state}, source)
    return f"starting from {source}; its classes differ, so all is kept but the class layer ({len(fresh)} tensors)"
