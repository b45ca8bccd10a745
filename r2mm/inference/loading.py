"""From a checkpoint to a network. What a file describes is checked before anything is built from it."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from r2mm.checkpoints.card import CARD_KEY, ModelCard
from r2mm.checkpoints.files import State, load_weights, read_checkpoint
from r2mm.errors import UserError
from r2mm.models.detector import PARTS, build_detector, build_part
from r2mm.models.normalized import Normalized
from r2mm.structures.bands import Bands
from r2mm.structures.inputs import ModelInput

_LOADING_KEYS = ("init_cfg", "pretrained", "checkpoint_path", "cache_dir")


def import_user_modules(modules: str | Sequence[str]) -> None:
    """Those that register a user's own parts, as a config's ``custom_imports`` would. They may lie in this folder."""
    for module in [modules] if isinstance(modules, str) else modules:
        path = Path(module)
        folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
        if str(folder.resolve()) not in sys.path:
            sys.path.append(str(folder.resolve()))
        try:
            import_module(name)
        except ImportError as error:
            raise UserError(f"cannot import {module}: {error}") from None


def without_loading(config: Any) -> Any:
    if isinstance(config, Mapping):
        return {key: without_loading(value) for key, value in config.items() if not str(key).startswith(_LOADING_KEYS)}
    return type(config)(map(without_loading, config)) if isinstance(config, list | tuple) else config


def _build_any_part(config: Mapping, source: object, trusted: bool, whole: bool = False) -> nn.Module:
    if str(config["type"]).removeprefix("mmdet.") in PARTS:
        return build_part(config)
    from r2mm.openmmlab.safe_building import build_safely, build_trusted

    return build_trusted(config) if trusted else build_safely(config, source, whole)


def has_our_head(config: Mapping) -> bool:
    """Whether a detector's config describes a ``DenseDetector``, whatever its backbone and neck."""
    return str(config["type"]).removeprefix("mmdet.") == "SBDet"


def _build_classifier(config: Mapping, card: ModelCard, source: object) -> nn.Module:
    import timm

    if not (config["name"].partition(".")[0].isidentifier() and timm.is_model(config["name"])):
        raise UserError(f"{source} asks for {config['name']!r}, which is not a model of timm")
    net = timm.create_model(config["name"], num_classes=len(card.classes), **config.get("options", {}))
    return Normalized(net, card.input.bands.channels, config)


def build_network(card: ModelCard, source: object, trusted: bool = False) -> nn.Module:
    """With fresh weights: ``Normalized``, a ``DenseDetector``, or any other detector as mmdet builds it.

    A card is ``trusted`` if it was made from a config, which is a program that the user chose to run.
    """
    config = without_loading(card.model)
    try:
        if not trusted:
            json.dumps(config)  # only numbers and text
        with torch.random.fork_rng([]):  # opening a file must not move the caller's random numbers
            if card.task == "classify":
                return _build_classifier(config, card, source)
            if has_our_head(config):
                return build_detector(config, partial(_build_any_part, source=source, trusted=trusted))
            return _build_any_part(config, source, trusted, whole=True)
    except (TypeError, KeyError, AttributeError, AssertionError) as error:
        raise UserError(f"{source} describes a model that cannot be built: {error!r}") from None


def network_with(card: ModelCard, state: State, source: object, trusted: bool = False) -> nn.Module:
    """The card's network with these weights, in eval mode."""
    network = build_network(card, source, trusted)
    load_weights(network.net if isinstance(network, Normalized) else network, state, source)
    return network.eval()


def _timm_card(checkpoint: dict[str, Any], source: object) -> ModelCard:
    """What timm's train.py records, as a card."""
    import timm

    args, state = vars(checkpoint["args"]), checkpoint["state_dict"]
    cfg = timm.models.get_pretrained_cfg(str(args["model"]).rpartition(":")[2])
    if cfg is None or not isinstance(cfg.classifier, str) or f"{cfg.classifier}.weight" not in state:
        raise UserError(f"{source} is not a classifier that timm knows: {args['model']!r}")
    options = dict(args.get("model_kwargs") or {})
    usual = 32 if options.get("small_input") else cfg.input_size[1]
    channels, size = (args.get("input_size") or (3, args.get("img_size") or usual))[:2]
    options["in_chans"] = channels = args.get("in_chans") or channels
    if args.get("gp"):
        options["global_pool"] = args["gp"]
    model = dict(name=args["model"], options=options, mean=args.get("mean"), std=args.get("std"))
    classes = [str(index) for index in range(len(state[f"{cfg.classifier}.weight"]))]
    described = ModelInput(size, Bands(channels, channels), crop=args.get("crop_pct") or cfg.crop_pct)
    card = ModelCard("classify", classes, model, described)
    return replace(card, exact=bool(build_network(card, source).exact))


def card_of(checkpoint: dict[str, Any], source: object) -> ModelCard | None:
    if CARD_KEY in checkpoint:
        return ModelCard.from_plain(checkpoint[CARD_KEY], source)
    return _timm_card(checkpoint, source) if hasattr(checkpoint.get("args"), "model") else None


def load_network(source: str | Path) -> tuple[ModelCard, nn.Module]:
    """A checkpoint's card, and its network in eval mode."""
    checkpoint = read_checkpoint(source)
    if not (card := card_of(checkpoint, source)):
        raise UserError(f"{source} does not describe its model; `r2mm test CONFIG CHECKPOINT` can score it")
    return card, network_with(card, checkpoint["state_dict"], source)
