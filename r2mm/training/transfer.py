"""Fine-tuning: start from a checkpoint, and keep all of it that the new classes, bands and boxes allow."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from r2mm.checkpoints.card import ModelCard
from r2mm.checkpoints.files import load_weights
from r2mm.errors import UserError
from r2mm.inference.loading import card_of
from r2mm.models.classifiers.base import resolve_strides
from r2mm.openmmlab.configs import set_num_classes


def _rows_per_class(model: nn.Module, model_cfg: Any, classes: int) -> dict[str, int]:
    """Of the tensors whose shape depends on the number of classes, whatever the model calls them."""
    other_cfg = copy.deepcopy(model_cfg)
    set_num_classes(other_cfg, classes + 1)
    other_cfg.get("options", {}).pop("pretrained", None)
    other = MODELS.build(other_cfg).state_dict()
    return {key: len(other[key]) - len(own) for key, own in model.state_dict().items() if own.shape != other[key].shape}


def _with_known_rows(key: str, fresh: Tensor, old: Tensor, rows: int, classes: Sequence, known: Sequence) -> Tensor:
    """Each class that the checkpoint knows keeps its rows, wherever it now stands."""
    ours, theirs = rows * len(classes), rows * len(known)
    if old.shape[1:] != fresh.shape[1:] or len(old) - theirs != len(fresh) - ours:
        return fresh
    merged = torch.cat([fresh[:ours], old[theirs:].to(fresh)])  # any further rows are the background's
    # Scores are laid out by anchor and then by class, and boxes by class and then by side.
    shape, axis = ((-1, rows), 0) if "reg" in key else ((rows, -1), 1)
    for name in set(classes) & set(known):
        learned = old[:theirs].unflatten(0, shape).select(axis, known.index(name))
        merged[:ours].unflatten(0, shape).select(axis, classes.index(name)).copy_(learned)
    return merged


def _for_other_bands(fresh: Tensor, old: Tensor) -> Tensor:
    """Each new band gets the mean filter, scaled so that a grey image gives what it gave before."""
    return (old.sum(1, keepdim=True) / fresh.shape[1]).expand_as(fresh)


def _weightless_options(model: Mapping) -> dict[str, Any]:
    """The options that change a network and leave no trace in its tensors' shapes."""
    options = model.get("backbone") or model.get("options") or {}
    strides = options.get("strides") if "name" in model else None
    resolved = resolve_strides(strides, options.get("small_input", False))
    return dict(centered=bool(options.get("centered")), strides=resolved)


def check_same_network(theirs: Mapping, ours: Mapping, source: object) -> None:
    if (earlier := _weightless_options(theirs)) != (now := _weightless_options(ours)):
        raise UserError(f"{source} is of another architecture: it has {earlier}, and the config has {now}")


def start_from(model: nn.Module, model_cfg: Any, card: ModelCard, checkpoint: dict, source: str) -> tuple[bool, str]:
    """Load the weights. Gives whether the model can already find some of the classes, and what was kept."""
    earlier, state, own = card_of(checkpoint, source), dict(checkpoint["state_dict"]), model.state_dict()
    known = list(earlier.classes if earlier else checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes", ()))
    shared, changes = [name for name in card.classes if name in known], []
    if known != card.classes:
        rows = _rows_per_class(model, model_cfg, len(card.classes))
        for key in rows.keys() & state.keys():
            merged = _with_known_rows(key, own[key], state[key], rows[key], card.classes, known)
            state[key] = merged if shared else own[key]
        kept = f"its rows for {len(shared)} of {len(card.classes)} classes are matched by name"
        changes.append(
            kept if shared else f"its classes differ, so all is kept but the class layer ({len(rows)} tensors)"
        )
    is_skilled = bool(shared)
    if earlier:
        check_same_network(earlier.model, model_cfg, source)
        differing = [key for key in own if key in state and own[key].shape != state[key].shape]
        bands = earlier.input.bands.channels, card.input.bands.channels
        if bands[0] != bands[1]:
            for key in differing:
                if own[key].ndim > 1 and (state[key].shape[1], own[key].shape[1]) == bands:
                    state[key] = _for_other_bands(own[key], state[key])
            changes.append(f"its first layer is spread from {bands[0]} bands to {bands[1]}")
        if earlier.box_type != card.box_type:
            outputs = tuple(f"bbox_head.box_towers.{i}.{len(t) - 1}." for i, t in enumerate(model.bbox_head.box_towers))  # type: ignore[union-attr,arg-type]
            state = {key: value for key, value in state.items() if not key.startswith(outputs)}
            state |= {key: value for key, value in own.items() if key.startswith(outputs)}
            changes.append(f"its boxes are {earlier.box_type}, so the last layer of each box tower is new")
            is_skilled = False
    load_weights(model, state, source)
    return is_skilled, "; ".join([f"starting from {'' if changes else 'all the weights of '}{source}", *changes])
