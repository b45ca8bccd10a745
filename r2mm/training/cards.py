"""A resolved config as the card that goes into its checkpoints."""

from collections.abc import Sequence
from typing import Any

from mmengine import Config

from r2mm.checkpoints.files import ModelCard, digest, plain
from r2mm.inference.loading import is_invariant
from r2mm.openmmlab.configs import innermost_dataset, of_type, task_of


def card_for(cfg: Config, classes: Sequence[str], held_out: Sequence[str] = ()) -> ModelCard:
    dataset = innermost_dataset(cfg.get("test_dataloader") or cfg.get("val_dataloader") or cfg.train_dataloader)
    shared: dict[str, Any] = dict(task=task_of(cfg), classes=list(classes), intensity=dataset.get("intensity"))
    shared["held_out"] = digest(held_out) if held_out else None
    if shared["task"] == "classify":
        model = dict(name=cfg.model.name, options=plain(cfg.model.get("options") or {}))
        return ModelCard(**shared, model=model, input_size=dataset["size"], exact=is_invariant(cfg.model.name))
    tiling = cfg.get("tiling") or {}
    shared |= dict(model=plain(cfg.model), tile_scale=tiling.get("scale"), tile_overlap=tiling.get("overlap", 0))
    if boxed := of_type(dataset.get("pipeline"), "Letterbox"):
        return ModelCard(**shared, input_size=boxed[0]["size"], exact=boxed[0].get("exact", False))
    scales = [
        step["scale"] for step in dataset.get("pipeline", ()) if "Resize" in str(step["type"]) and "scale" in step
    ]
    sides = scales[0] if scales else (1333, 800)  # mmdet's usual
    sides = [sides] if isinstance(sides, int) else sides
    return ModelCard(**shared, input_size=max(sides), short_side=min(sides))
