"""Run a network on a batch of pixels, in PyTorch, ONNX Runtime or OpenVINO."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from r2mm.checkpoints.card import CARD_KEY, ModelCard
from r2mm.checkpoints.files import locate
from r2mm.errors import UserError
from r2mm.inference.fuse import fuse, pack_filters
from r2mm.inference.loading import load_network
from r2mm.layers.kernels.routes import routes_for
from r2mm.machine import choose_device, cores
from r2mm.models.detector import DenseDetector
from r2mm.models.normalized import Normalized

# From (N, H, W, C) pixels in 0..255 to a network's outputs.
Runtime = Callable[[np.ndarray], Any]
FIXED_SHAPES = 3


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 rounds too coarsely for the exact models' promise. torch refuses a mix of its old and new settings."""
    cudnn: Any = torch.backends.cudnn
    try:
        owner, name, off, before = cudnn, "allow_tf32", False, cudnn.allow_tf32
    except RuntimeError:
        owner, name, off, before = cudnn.conv, "fp32_precision", "ieee", cudnn.conv.fp32_precision  # type: ignore[assignment]
    setattr(owner, name, off)
    try:
        yield
    finally:
        setattr(owner, name, before)


class TorchRuntime:
    def __init__(self, network: nn.Module, device: torch.device, half: bool) -> None:
        self.device = device
        self.dtype = (torch.float16 if device.type == "cuda" else torch.bfloat16) if half else torch.float32
        with torch.autocast(device.type, self.dtype, enabled=half):
            routes = routes_for(torch.empty(0, device=device))
        self.network = fuse(network, routes).to(device, self.dtype)
        if device.type == "cpu" and not half:
            pack_filters(self.network)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> Any:
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2)
        with without_tf32() if images.is_cuda else nullcontext():
            return self.network((images / 255).to(self.dtype))


def _import_openvino() -> ModuleType:
    # Importing its converter, which we don't need, would report to Intel's telemetry.
    converter = "openvino.tools.ovc"
    if converter in sys.modules:
        return import_module("openvino")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[converter]


def _openvino_session(model: bytes, half: bool) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A graph of one shape runs in three quarters of the time, but is slow to compile: the first few get their own."""
    core, graphs = _import_openvino().Core(), dict[tuple | None, Any]()
    hints = {"INFERENCE_PRECISION_HINT": "bf16" if half else "f32", "PERFORMANCE_HINT": "LATENCY"}

    def run(images: np.ndarray) -> list[np.ndarray]:
        shape = images.shape if images.shape in graphs or len(graphs) < FIXED_SHAPES else None
        if shape not in graphs:
            graph = core.read_model(model)
            if shape:
                graph.reshape(list(shape))
            graphs[shape] = core.compile_model(graph, "CPU", hints)
        return list(graphs[shape](images).values())

    return run


def onnx_session(model: bytes, runtime: str, half: bool = False) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A function from float32 NCHW images to the graph's outputs."""
    if runtime == "openvino":
        return _openvino_session(model, half)
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the cores are needed between runs
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})


def _has_external_data(message: Any) -> bool:
    """Whether a tensor, at any depth of an ONNX model, names another file to read."""
    for field, value in message.ListFields():
        if field.name in ("external_data", "data_location") and value:
            return True
        if field.message_type and any(map(_has_external_data, [value] if hasattr(value, "ListFields") else value)):
            return True
    return False


def read_onnx(path: Path) -> tuple[ModelCard, bytes]:
    import onnx

    data = path.read_bytes()
    try:
        model = onnx.load_model_from_string(data)
    except Exception:
        raise UserError(f"{path} is damaged, or no ONNX model") from None
    stored = {entry.key: entry.value for entry in model.metadata_props}
    if CARD_KEY not in stored or _has_external_data(model):
        raise UserError(f"{path} was not written by `r2mm export`")
    return ModelCard.from_plain(stored[CARD_KEY], path), data


def _open_onnx(path: Path, runtime: str, half: bool) -> tuple[ModelCard, Runtime]:
    card, data = read_onnx(path)
    session = onnx_session(data, runtime, half)

    def run(pixels: np.ndarray) -> Any:
        images = np.divide(pixels.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")
        outputs = [torch.from_numpy(output) for output in session(images)]
        return outputs if card.task == "detect" else outputs[0]

    return card, run


def open_model(
    source: str | Path, device: str | None, runtime: str | None, half: bool | None
) -> tuple[ModelCard, Runtime]:
    """A checkpoint or an ONNX file, ready to run. ``half=None`` means on a GPU, unless the model is exact."""
    path = locate(source)
    if path.suffix == ".onnx":
        if device not in (None, "cpu") or runtime not in (None, "openvino", "onnxruntime"):
            raise UserError("an ONNX model runs on the CPU, with runtime 'openvino' or 'onnxruntime'")
        if half and runtime == "onnxruntime":
            raise UserError("ONNX Runtime runs in float32: leave out half, or use the runtime 'openvino'")
        fastest = "openvino" if half and find_spec("openvino") else "onnxruntime"
        return _open_onnx(path, runtime or fastest, bool(half))
    if runtime not in (None, "torch"):
        raise UserError(f"the runtime {runtime!r} needs an ONNX file: run `r2mm export` first")
    chosen = choose_device(device)
    card, network = load_network(path)
    return card, runtime_for(network, card, chosen, half)


def runtime_for(network: nn.Module, card: ModelCard, device: torch.device, half: bool | None) -> Runtime:
    if isinstance(network, DenseDetector | Normalized):
        return TorchRuntime(network, device, device.type == "cuda" and not card.exact if half is None else half)
    from r2mm.openmmlab.runtime import MMDetRuntime

    return MMDetRuntime(fuse(network.to(device)), device, len(card.classes), bool(half))
