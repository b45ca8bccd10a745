"""``r2mm analyze``: a model's costs, equivariance and pictures, or several runs' curves."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from r2mm.checkpoints.card import ModelCard, plain
from r2mm.checkpoints.files import shipped_weights
from r2mm.data.images import View, open_image
from r2mm.data.resizing import center_crop, letterbox
from r2mm.data.scenes import draw_scene
from r2mm.errors import UserError
from r2mm.evaluation.analysis.costs import costs
from r2mm.evaluation.analysis.curves import plot_curves, read_history
from r2mm.evaluation.analysis.equivariance import delta_sizes, equivariance_errors, fit_norms, row_outputs
from r2mm.evaluation.analysis.pictures import draw_feature_maps, draw_heat_maps
from r2mm.folders import new_folder
from r2mm.inference.loading import build_network, load_network
from r2mm.models.detector import DenseDetector
from r2mm.models.neck import PathAggregation
from r2mm.models.normalized import Normalized
from r2mm.structures.bands import Bands
from r2mm.structures.inputs import ModelInput
from r2mm.text import printable, table


def _input_of(model: Mapping, size: int) -> ModelInput:
    channels = model.get("options", {}).get("in_chans") or model.get("backbone", {}).get("in_channels", 3)
    return ModelInput(size, Bands(channels, channels))


def _fresh_card(name: str, options: Mapping[str, Any]) -> ModelCard:
    if timm.is_model(name) and not name.endswith(".py"):
        cfg: Any = timm.models.get_pretrained_cfg(name)
        model = dict(name=name, options=dict(options))
        return ModelCard("classify", [""] * cfg.num_classes, model, _input_of(model, cfg.input_size[1]))
    from r2mm.openmmlab.configs import load_config, task_of

    cfg = load_config(name, options)
    size = cfg.get("input_size") if isinstance(cfg.get("input_size"), int) else 640
    return ModelCard(task_of(cfg), [""] * cfg.model.get("num_classes", 0), plain(cfg.model), _input_of(cfg.model, size))


def _open(name: str, options: Mapping[str, Any]) -> tuple[ModelCard, nn.Module, bool]:
    """The card, the network, and whether it is trained."""
    if name in shipped_weights() or Path(name).suffix in (".pth", ".pt", ".tar", ".safetensors", ".onnx"):
        if options:
            raise UserError("--cfg-options applies to a config or a timm name, not to a checkpoint")
        return *load_network(name), True
    card = _fresh_card(name, options)
    torch.manual_seed(0)
    return card, build_network(card, name, trusted=True).eval(), False


def _input(card: ModelCard, path: Path | None, size: int) -> Tensor:
    if path:
        image = View(open_image(path), card.input.bands).read()
    else:
        image = draw_scene(np.random.default_rng(1), 256)[0][..., np.arange(card.input.bands.channels) % 3]
    if card.task == "detect":
        pixels = letterbox(image, size / max(image.shape[:2]), exact=True)[0]
    else:
        pixels = center_crop(image, size, card.input.crop, exact=True)
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def _analyze_model(name: str, image: Path | None, size: int | None, out: Path | None, options: Mapping) -> Path:
    card, network, trained = _open(name, options)
    has_our_rows = isinstance(network, DenseDetector) and isinstance(network.neck, PathAggregation)
    if not (has_our_rows or isinstance(network, Normalized)):
        raise UserError(f"{name} has mmdet's parts; analyze takes SBDet, our YOLOv8 and timm's classifiers")
    # At the model's own size: a transformer would fail at any other before it could be told this.
    if not any(getattr(x, "ndim", 0) == 4 for x in row_outputs(network, _input(card, None, card.input.size)).values()):
        raise UserError(f"{name} has no feature maps to analyze")
    size = size or card.input.size
    size = -(-size // 32) * 32 if card.task == "detect" else size
    images = _input(card, image, size)
    if not trained:
        fit_norms(network, torch.cat([images, images.flip(3)]))
    errors, deltas = equivariance_errors(network, images), delta_sizes(network)
    rows = [
        dict(row=row, module=kind, parameters=count, flops=flops, equivariance_error=errors.get(row))
        for row, (kind, count, flops) in costs(network, card.input.bands.channels, size).items()
    ]
    lines: list[list[Any]] = [["row", "module", "parameters", f"GFLOPs at {size}²", "equivariance error"]]
    for row, kind, count, flops, error in map(dict.values, rows):
        lines.append([row, kind, f"{count:,}", f"{flops / 1e9:.3f}", "" if error is None else f"{error:.1e}"])  # type: ignore[operator]
    print(f"{printable(name)}{'' if trained else ', untrained'}\n\n{table(lines)}\n")
    if deltas:
        print(table([["layer", "root mean square of Δ"], *([key, f"{rms:.3f}"] for key, rms in deltas.items())]) + "\n")
    out = out or new_folder(Path("work_dirs/analysis"))
    out.mkdir(parents=True, exist_ok=True)
    (out / "analysis.json").write_text(json.dumps(dict(input_size=size, rows=rows, delta=deltas), indent=1))
    draw_feature_maps(network, images, out / "feature_maps.png")
    draw_heat_maps(network, images, out / "layer_cam.png")
    return out


def analyze(names: Sequence[str], image: Path | None, size: int | None, out: Path | None, options: Mapping) -> None:
    if len(names) == 1 and not Path(names[0]).is_dir():
        folder = _analyze_model(names[0], image, size, out, options)
        print(f"wrote analysis.json, feature_maps.png and layer_cam.png in {folder}")
        return
    histories = [(Path(name).resolve().name, read_history(Path(name))) for name in names]
    plot_curves(histories, target := (out or new_folder(Path("work_dirs/analysis"))) / "curves.png")
    print(f"wrote {target}")
