"""From a checkpoint to a network. What a file describes is checked before anything is built from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from r2mm.checkpoints.files import CARD_KEY, ModelCard, load_weights, read_checkpoint
from r2mm.errors import UserError
from r2mm.models.detector import PARTS, build_detector

_LOADING_KEYS = ("init_cfg", "pretrained", "checkpoint_path", "cache_dir")


class Normalized(nn.Module):
    """A timm classifier that takes RGB / 255, like the detectors."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: Any, channels: int, statistics: Mapping | None = None) -> None:
        super().__init__()
        self.net = net
        for name in ("mean", "std"):
            values = torch.tensor((statistics or {}).get(name) or net.pretrained_cfg[name], dtype=torch.float32)
            values = values if len(values) == channels else values.mean().repeat(channels)
            self.register_buffer(name, values[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)


def _without_loading(config: Any) -> Any:
    if isinstance(config, Mapping):
        return {key: _without_loading(value) for key, value in config.items() if not str(key).startswith(_LOADING_KEYS)}
    return type(config)(map(_without_loading, config)) if isinstance(config, list | tuple) else config


def _check_names(config: Any, source: object) -> None:
    """mmcv evaluates the ``type`` of an NMS, and mmengine imports a ``_scope_``."""
    if isinstance(config, Mapping):
        name, scope = str(config.get("type", "nms")), config.get("_scope_", "mmdet")
        if not name.removeprefix("mmdet.").isidentifier() or scope != "mmdet":
            raise UserError(f"{source} asks for {name!r} of {scope!r}, which is not a part of mmdet")
        if isinstance(config.get("nms"), Mapping) and config["nms"].get("type", "nms") not in ("nms", "soft_nms"):
            raise UserError(f"{source} asks for {config['nms']['type']!r}, which is no kind of NMS")
        config = list(config.values())
    for item in config if isinstance(config, list | tuple) else ():
        _check_names(item, source)


def _mmdet_model(config: dict, source: object) -> nn.Module:
    from mmdet.models import BaseDetector
    from mmdet.registry import MODELS
    from mmengine import ConfigDict, DefaultScope
    from mmengine.model import revert_sync_batchnorm

    from r2mm.openmmlab.safe_building import refusal, registered_parts_only

    _check_names(config, source)
    with DefaultScope.overwrite_default_scope("mmdet"), registered_parts_only(source):
        if not issubclass(MODELS.get(config["type"]) or object, BaseDetector):
            raise refusal(source, config["type"])
        return revert_sync_batchnorm(MODELS.build(ConfigDict(config)))


def is_ours(config: Mapping) -> bool:
    """Whether a detector is made of our parts alone, and so runs without mmdet."""
    return config["type"] == "SBDet" and all(config[k]["type"] in PARTS for k in ("backbone", "neck", "bbox_head"))


def build_network(card: ModelCard, source: object) -> nn.Module:
    """With fresh weights: ``Normalized``, a ``DenseDetector``, or any other detector as mmdet builds it."""
    config = _without_loading(card.model)
    try:
        json.dumps(config)  # only numbers and text
        if card.task == "classify":
            if not (config["name"].partition(".")[0].isidentifier() and timm.is_model(config["name"])):
                raise UserError(f"{source} asks for {config['name']!r}, which is not a model of timm")
            options = config.get("options", {})
            net = timm.create_model(config["name"], num_classes=len(card.classes), **options)
            return Normalized(net, card.channels, config)
        if is_ours(config):
            return build_detector(config)
        return _mmdet_model(config, source)
    except (TypeError, KeyError, AttributeError, AssertionError) as error:
        raise UserError(f"{source} describes a model that cannot be built: {error!r}") from None


def _timm_card(checkpoint: dict[str, Any], source: object) -> ModelCard:
    """What timm's train.py records, as a card."""
    args, state = vars(checkpoint["args"]), checkpoint["state_dict"]
    cfg = timm.models.get_pretrained_cfg(str(args["model"]).rpartition(":")[2])
    if cfg is None or not isinstance(cfg.classifier, str) or f"{cfg.classifier}.weight" not in state:
        raise UserError(f"{source} is not a classifier that timm knows: {args['model']!r}")
    options = dict(args.get("model_kwargs") or {})
    shape = args.get("input_size") or (
        3,
        args.get("img_size") or (32 if options.get("small_input") else cfg.input_size[1]),
    )
    options["in_chans"] = args.get("in_chans") or shape[0]
    if args.get("gp"):
        options["global_pool"] = args["gp"]
    model = dict(name=args["model"], options=options, mean=args.get("mean"), std=args.get("std"))
    classes = [str(index) for index in range(len(state[f"{cfg.classifier}.weight"]))]
    crop = args.get("crop_pct") or cfg.crop_pct
    return ModelCard("classify", classes, model, shape[1], exact=is_invariant(args["model"]), crop=crop)


def is_invariant(name: str) -> bool:
    return name.partition(".")[0].endswith("_exact") or name.startswith("symnet")


def card_of(checkpoint: dict[str, Any], source: object) -> ModelCard | None:
    if CARD_KEY in checkpoint:
        return ModelCard.from_plain(checkpoint[CARD_KEY], source)
    return _timm_card(checkpoint, source) if hasattr(checkpoint.get("args"), "model") else None


def load_network(source: str | Path, card: ModelCard | None = None) -> tuple[ModelCard, nn.Module]:
    """A checkpoint's card, and its network in eval mode. ``card`` takes the place of the file's."""
    checkpoint = read_checkpoint(source)
    if not (card := card or card_of(checkpoint, source)):
        raise UserError(f"{source} does not describe its model; `r2mm test CONFIG CHECKPOINT` can score it")
    with torch.random.fork_rng([]):  # opening a file must not move the caller's random numbers
        network = build_network(card, source)
    load_weights(network.net if isinstance(network, Normalized) else network, checkpoint["state_dict"], source)
    return card, network.eval()
