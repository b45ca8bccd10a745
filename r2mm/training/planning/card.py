"""The model's input, as both the card and the config's pipelines state it."""

import math
from dataclasses import replace

import numpy as np
import timm
from mmengine import Config

from r2mm.checkpoints.card import ModelCard, plain
from r2mm.errors import UserError
from r2mm.inference.loading import build_network, has_our_head
from r2mm.openmmlab.configs import LOADERS, datasets_of, of_type, task_of
from r2mm.structures.bands import Bands
from r2mm.structures.inputs import MULTIPLE, ModelInput
from r2mm.structures.object_sizes import ObjectSizes
from r2mm.training.planning.facts import Survey, our_head

_MMDETS_USUAL = (1333, 800)
_MOST_MEASURED = 5000  # images


def model_input(cfg: Config, bands: Bands) -> ModelInput:
    """From ``input_size`` and ``tiling`` or, in a config without them, from the pipeline that it tests with."""
    dataset = list(datasets_of(cfg).values())[-1]
    size, pipeline = cfg.get("input_size") or dataset.get("size"), dataset.get("pipeline", ())
    if size and (not pipeline or of_type([cfg.get(name) for name in LOADERS], "FastMosaic", "Letterbox")):
        tiling = cfg.get("tiling") or {}
        return ModelInput(size, bands, **tiling, tile=max(ModelInput.tile, 4 * tiling.get("overlap", 0)))
    for step in of_type(pipeline, "Letterbox"):
        return ModelInput(step.get("size") or ModelInput.tile, bands, scale=step.get("scale"))
    steps = [step for step in pipeline if "Resize" in str(step["type"])]
    if not steps and not size:
        return ModelInput(ModelInput.tile, bands, scale=1.0)
    sides = next((step["scale"] for step in steps if step.get("scale")), _MMDETS_USUAL)
    sides = [sides] if isinstance(sides, int) else sides
    if size and size != max(sides):
        raise UserError("input_size is for FastMosaic and Letterbox: in this config, change the scale of each Resize")
    return ModelInput(max(sides), bands, short_side=min(sides))


def with_measures(described: ModelInput, found: Survey) -> ModelInput:
    """Add how large the run's images, pixels and objects are, from which prediction works out a scale."""
    seen = [sample for name, split in found.data.splits.items() if name != "test" for sample in split]
    sides = np.percentile([max(sample.width, sample.height) for sample in seen], (0, 50, 100)).round().astype(int)
    measured = seen[:: math.ceil(len(seen) / _MOST_MEASURED)]
    scales = [described.scale_for(sample.width, sample.height) for sample in measured]
    sizes = ObjectSizes.of([sample.counted for sample in measured], scales, len(found.data.classes))
    return replace(described, image_sides=tuple(sides.tolist()), pixel_size=found.pixel_size, object_sizes=sizes)


def card_for(cfg: Config, classes: list[str], described: ModelInput) -> ModelCard:
    """Also writes the input into ``cfg``'s pipelines. Exactness is what the built parts say of themselves."""
    if task_of(cfg) == "classify":
        if getattr(timm.models.get_pretrained_cfg(cfg.model.name), "fixed_input_size", False):
            cfg.model.setdefault("options", {}).setdefault("img_size", described.size)
        model = dict(name=cfg.model.name, options=plain(cfg.model.get("options") or {}))
    else:
        model = plain(cfg.model)
    head = our_head(model)
    card = ModelCard(task_of(cfg), classes, model, described, box_type=head.BOX_TYPE if head else "upright")
    if card.task == "classify" or has_our_head(model):
        network = build_network(card, cfg.filename or "the config", trusted=True)
        described = replace(described, multiple=getattr(network, "multiple", MULTIPLE))
        card = replace(card, exact=bool(network.exact), input=described)

    for loader in filter(None, map(cfg.get, LOADERS)):
        for step in of_type(loader, "FastMosaic", "Letterbox", "ClassificationFolder") if cfg.get("input_size") else ():
            padded = math.ceil(described.size / described.multiple) * described.multiple
            step["size"] = padded if step["type"] == "FastMosaic" else described.size
            if step["type"] == "Letterbox":
                step["scale"] = described.scale
        for step in of_type(loader, "Letterbox"):
            step["exact"] = card.exact
    return card
