"""Run a network on a batch of pixels, in PyTorch, ONNX Runtime or OpenVINO."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from r2mm.checkpoints.files import CARD_KEY, ModelCard, locate
from r2mm.errors import UserError
from r2mm.inference.fuse import fuse
from r2mm.inference.loading import Normalized, load_network
from r2mm.layers.kernels.routes import HAS_AVX512, routes_for
from r2mm.machine import choose_device, cores, keep_freed_memory
from r2mm.models.detector import DenseDetector

# From (N, H, W, C) pixels in 0..255 to a network's outputs.
Runtime = Callable[[np.ndarray], Any]


class TorchRuntime:
    def __init__(self, network: nn.Module, device: torch.device, half: bool) -> None:
        self.device = device
        self.dtype = (torch.float16 if device.type == "cuda" else torch.bfloat16) if half else torch.float32
        with torch.autocast(device.type, self.dtype, enabled=half):
            routes = routes_for(torch.empty(0, device=device))
        self.network = fuse(network, routes).to(device, self.dtype)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> Any:
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2)
        # TF32 rounds too coarsely for the exact models' promise.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.network((images / 255).to(self.dtype))


class MMDetRuntime:
    """Any other mmdet detector, which does its own NMS: it gives boxes, scores and labels per image."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.device = device
        self.network: Any = fuse(network.to(device))
        settings = (getattr(part, "test_cfg", None) or {} for part in self.network.modules())
        self.limits = [cfg for cfg in settings if "score_thr" in cfg]  # a proposal network has none, and keeps its own

    def set_limits(self, min_score: float, limit: int) -> None:
        for settings in self.limits:
            settings.update(score_thr=min_score, max_per_img=limit, nms_pre=10 * limit)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> list[tuple[Tensor, Tensor, Tensor]]:
        from mmdet.structures import DetDataSample

        meta = dict(img_shape=pixels.shape[1:3], ori_shape=pixels.shape[1:3], scale_factor=(1.0, 1.0))
        bgr = torch.from_numpy(pixels).permute(0, 3, 1, 2).flip(1)
        batch = dict(inputs=list(bgr), data_samples=[DetDataSample(metainfo=meta) for _ in bgr])
        found = (result.pred_instances for result in self.network.test_step(batch))
        return [(one.bboxes, one.scores, one.labels) for one in found]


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


def onnx_session(model: bytes, runtime: str, half: bool = False) -> Callable[[np.ndarray], list[np.ndarray]]:
    """A function from float32 NCHW images to the graph's outputs."""
    if runtime == "openvino":
        core = _import_openvino().Core()
        hints = {"INFERENCE_PRECISION_HINT": "bf16" if half else "f32", "PERFORMANCE_HINT": "LATENCY"}
        compiled = core.compile_model(core.read_model(model), "CPU", hints)
        return lambda images: list(compiled(images).values())
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the cores are needed between runs
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})


def read_onnx(path: Path) -> tuple[ModelCard, bytes]:
    import onnx
    from onnx.external_data_helper import _get_all_tensors, uses_external_data

    data = path.read_bytes()
    try:
        model = onnx.load_model_from_string(data)
    except Exception:
        raise UserError(f"{path} is damaged, or no ONNX model") from None
    stored = {entry.key: entry.value for entry in model.metadata_props}
    if CARD_KEY not in stored or any(map(uses_external_data, _get_all_tensors(model))):
        raise UserError(f"{path} was not written by `r2mm export`")
    return ModelCard.from_plain(stored[CARD_KEY], path), data


def _open_onnx(path: Path, runtime: str, half: bool, given: ModelCard | None) -> tuple[ModelCard, Runtime]:
    stored, data = read_onnx(path)
    card, session = given or stored, onnx_session(data, runtime, half)

    def run(pixels: np.ndarray) -> Any:
        images = np.divide(pixels.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")
        outputs = [torch.from_numpy(output) for output in session(images)]
        return outputs if card.task == "detect" else outputs[0]

    return card, run


def open_model(
    source: str | Path, device: str | None, runtime: str | None, half: bool | None, card: ModelCard | None = None
) -> tuple[ModelCard, Runtime]:
    """A checkpoint or an ONNX file, ready to run. ``half=None`` means on a GPU, unless the model is exact."""
    path = locate(source)
    keep_freed_memory()
    if path.suffix == ".onnx":
        if device not in (None, "cpu") or runtime not in (None, "openvino", "onnxruntime"):
            raise UserError("an ONNX model runs on the CPU, with runtime 'openvino' or 'onnxruntime'")
        fastest = "openvino" if (HAS_AVX512 or half) and find_spec("openvino") else "onnxruntime"
        return _open_onnx(path, runtime or fastest, bool(half), card)
    if runtime not in (None, "torch"):
        raise UserError(f"the runtime {runtime!r} needs an ONNX file: run `r2mm export` first")
    chosen = choose_device(device)
    card, network = load_network(path, card)
    if not isinstance(network, DenseDetector | Normalized):
        return card, MMDetRuntime(network, chosen)
    return card, TorchRuntime(network, chosen, chosen.type == "cuda" and not card.exact if half is None else half)
