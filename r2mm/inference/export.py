"""Write a checkpoint as ONNX, as a ``torch.export`` program or as safetensors, and check what was written."""

import io
import json
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from r2mm.checkpoints.card import CARD_KEY, ModelCard
from r2mm.checkpoints.card import plain as as_plain
from r2mm.checkpoints.files import locate, write_atomically
from r2mm.errors import UserError
from r2mm.inference.fuse import assume_even_sides, assume_sides_of, fuse
from r2mm.inference.loading import import_user_modules, load_network
from r2mm.inference.runtimes import onnx_session
from r2mm.layers.kernels.routes import ROUTES, Routes
from r2mm.models.classifiers.base import StagedClassifier
from r2mm.models.detector import DenseDetector
from r2mm.models.normalized import Normalized
from r2mm.structures.boxes import BOX_TYPES
from r2mm.structures.inputs import MULTIPLE

FORMATS = ("onnx", "pt2", "safetensors")
TOLERANCE = 1e-3  # of the largest output
HALF_TOLERANCE = 5e-2


def _takes_any_size(network: nn.Module, card: ModelCard) -> bool:
    inner = getattr(network, "net", network)
    return isinstance(inner, DenseDetector) or (isinstance(inner, StagedClassifier) and card.input.size % MULTIPLE == 0)


def _plain_with_example(network: nn.Module, card: ModelCard, routes: Routes) -> tuple[nn.Module, Tensor]:
    plain, channels = fuse(network, routes), card.input.bands.channels
    if _takes_any_size(network, card):
        assume_even_sides(plain)
        example = torch.rand(2, channels, 3 * MULTIPLE, 5 * MULTIPLE)
    else:
        assume_sides_of(plain, example := torch.rand(2, channels, card.input.size, card.input.size))
    return plain.to(memory_format=torch.contiguous_format), example  # type: ignore[call-overload]


def to_program(network: nn.Module, card: ModelCard) -> torch.export.ExportedProgram:
    """The fused network, with a dynamic batch and, where it allows, any size in multiples of 32."""
    plain, example = _plain_with_example(network, card, Routes())
    shape: dict[int, Any] = {0: torch.export.Dim("batch", max=4096)}
    for axis, name in ((2, "rows"), (3, "columns")) if _takes_any_size(network, card) else ():
        shape[axis] = MULTIPLE * torch.export.Dim(name, min=2, max=1024)
    return torch.export.export(plain, (example,), dynamic_shapes=(shape,))


def _preprocessing(card: ModelCard) -> dict[str, Any]:
    """For those who run the file without r2mm."""
    described, bands = card.input, card.input.bands
    resizing = "multiplied by scale" if described.scale else "long side to input_size"
    fit = f"{resizing}, centred on grey 114, to multiples of {described.multiple}"
    deep = "NCHW, each band from 0 to 1 over its intensity range"
    return {
        "input": deep if bands.intensity else f"NCHW, {'RGB' if bands.channels == 3 else 'bands'} / 255",
        "input_size": described.size,
        "scale": described.scale,
        "fit": fit if card.task == "detect" else "centre crop",
        "bands": bands.chosen,
        "intensity": bands.intensity,
    }


def to_onnx(network: nn.Module, card: ModelCard) -> bytes:
    """The same as ONNX. Tracing takes seconds, where the exporter built on ``torch.export`` can take minutes."""
    import onnx

    plain, example = _plain_with_example(network, card, ROUTES["onnx"])
    outputs = ["boxes", "scores"] if card.task == "detect" else ["logits"]
    axes = {name: {0: "batch"} | ({1: "points"} if card.task == "detect" else {}) for name in outputs}
    axes["images"] = {0: "batch"} | ({2: "height", 3: "width"} if _takes_any_size(network, card) else {})
    buffer: Any = io.BytesIO()
    names: dict[str, Any] = dict(input_names=["images"], output_names=outputs, dynamic_axes=axes)
    torch.onnx.export(plain, (example,), buffer, opset_version=17, dynamo=False, **names)
    model = onnx.load_model_from_string(buffer.getvalue())
    metadata = {
        CARD_KEY: json.dumps(card.to_plain()),
        "classes": json.dumps(card.classes),
        "preprocessing": json.dumps(_preprocessing(card)),
    }
    if card.thresholds:
        metadata["thresholds"] = json.dumps(as_plain(dict(scores=card.thresholds.scores, iou=card.thresholds.iou)))
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


def _difference(network: nn.Module, run: Callable[[Tensor], Any], card: ModelCard) -> float:
    """The largest error against PyTorch, relative to the largest output, on a shape that tracing never saw."""
    size, side = card.input.size, max(card.input.size // MULTIPLE, 2) * MULTIPLE
    shape = (side, side + 2 * MULTIPLE) if _takes_any_size(network, card) else (size, size)
    noise = torch.rand(3, card.input.bands.channels, 12, 12, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(noise, shape, mode="bilinear")
    expected, found = (out if isinstance(out, list | tuple) else [out] for out in (network(images), run(images)))
    pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(expected, found, strict=True)]
    if card.box_type == "upright":
        return float(np.max([np.abs(b - a).max() / np.abs(a).max() for a, b in pairs]))
    # Equal boxes may have other numbers, and where a point sees no direction at all, rounding decides its angle.
    a, b = (np.hstack([boxes.bounds, boxes.sides]) for boxes in map(BOX_TYPES[card.box_type], pairs[0]))
    boxes_error = np.quantile(np.abs(b - a).max(1), 0.99) / np.abs(a).max()
    return float(np.maximum(boxes_error, np.abs(pairs[1][1] - pairs[1][0]).max() / pairs[1][0].max()))


@torch.no_grad()
def write_export(source: str | Path, target: Path) -> float:
    """Write the format that ``target``'s suffix names, if it agrees with PyTorch. Gives the difference."""
    card, network = load_network(source)
    kind = target.suffix.removeprefix(".")
    if kind not in FORMATS:
        raise UserError(f"{target}: the name must end in .onnx, .pt2 or .safetensors")
    if kind != "safetensors" and not isinstance(network, DenseDetector | Normalized):
        raise UserError(f"{source} is a {card.model['type']} with mmdet's parts, which only mmdeploy can export")
    stored, differences = json.dumps(card.to_plain()), []

    def write(path: Path) -> None:
        runs: list[Callable[[Tensor], Any]]
        if kind == "safetensors":
            state = getattr(network, "net", network).state_dict()
            # Norm statistics can leave float16's range, and are few.
            small = {key: (value.half() if value.ndim > 1 else value).contiguous() for key, value in state.items()}
            path.write_bytes(safetensors.torch.save(small, {CARD_KEY: stored}))
            runs = [load_network(path)[1]]
        elif kind == "pt2":
            torch.export.save(program := to_program(network, card), path, extra_files={f"{CARD_KEY}.json": stored})
            runs = [program.module()]
        else:
            path.write_bytes(model := to_onnx(network, card))
            sessions = [onnx_session(model, name) for name in ("onnxruntime", "openvino") if find_spec(name)]
            runs = [lambda images, session=session: session(images.numpy()) for session in sessions]  # type: ignore[misc]
        differences.append(max(_difference(network, run, card) for run in runs))
        if not differences[0] < (HALF_TOLERANCE if kind == "safetensors" else TOLERANCE):
            raise UserError(f"the export differs from PyTorch by {differences[0]:.1e}, so {target} was not written")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's exporters warn about their own internals
        write_atomically(target, write)
    return differences[0]


def _targets(source: str | Path, out: Path | None, formats: Sequence[str] | None) -> list[Path]:
    """The files to write: ``out`` itself if it names a format, or else one per format in that folder."""
    path = locate(source)
    if out and out.suffix.removeprefix(".") in FORMATS:
        found = [out.with_suffix(f".{kind}") for kind in formats] if formats else [out]
    else:
        folder = out or (path.parent if Path(source).is_file() else Path())
        found = [folder / f"{path.stem}.{kind}" for kind in formats or ("onnx", "pt2")]
    if path.resolve() in [target.resolve() for target in found]:
        raise UserError(f"the export would replace {source}: choose another --out")
    return found


def export(
    checkpoint: str | Path,
    format: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    imports: str | Sequence[str] = (),
) -> Path | list[Path]:
    """Write a checkpoint in other formats, each only if it agrees with PyTorch.

    Args:
        format: ``'onnx'``, ``'pt2'`` or ``'safetensors'``, or a list of them. By default the first two.
        out: A file, or a folder. By default beside the checkpoint.
        imports: Modules that register your own parts.

    Returns:
        The file if one format was named, by a string or by ``out``; otherwise a list of the files.
    """
    formats = [format] if isinstance(format, str) else format
    if unknown := [name for name in formats or () if name not in FORMATS]:
        raise UserError(f"the format must be one of {', '.join(FORMATS)}, not {unknown[0]!r}")
    import_user_modules(imports)
    targets = _targets(checkpoint, Path(out) if out else None, formats)
    for target in targets:
        print(f"wrote {target}; it differs from PyTorch by {write_export(checkpoint, target):.1e} at most")
    return targets[0] if len(targets) == 1 and not isinstance(format, list | tuple) else targets
