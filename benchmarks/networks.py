"""Networks alone, without loss or NMS: r2mm, the paper's transcription, and Ultralytics' models."""

import io
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks import literal
from benchmarks.peer import use_ultralytics
from benchmarks.timing import Clock, Work, isolated
from r2mm.checkpoints.card import ModelCard
from r2mm.inference.export import to_onnx
from r2mm.inference.runtimes import TorchRuntime, onnx_session
from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.detector import sbdet
from r2mm.structures.inputs import ModelInput

PEERS = {"t": ("yolov8n", "yolo26n"), "n": ("yolov8n", "yolov8s", "yolov8m", "yolo26n")}  # by our size
Row = tuple[str, dict[str, float]]  # what was measured, and each contender's figure


@dataclass
class Case:
    """Size ``t`` is ``sbdet_t_exact``, which is not in the paper and so has no baseline."""

    device: torch.device
    size: str
    batch: int
    pixels: int
    half: bool
    rounds: int
    peers: Path | None = None
    classifier: bool = False
    classes: int = 80
    autotune: bool = True
    clock: Clock = time.perf_counter

    def images(self) -> Tensor:
        return torch.rand(self.batch, 3, self.pixels, self.pixels, device=self.device)

    def name(self, work: str, precision: str) -> str:
        model = f"{'R2Net' if self.classifier else 'SBDet'}-{self.size}{' exact' * (self.size == 't')}"
        return f"{model} {work}, {self.batch}×{self.pixels}², {precision if self.half else 'float32'}"

    def contenders(self, baseline: bool = True, variants: Sequence[str] = ()) -> list[str]:
        ours = ["r2mm"] if self.size == "t" else ["baseline"] * baseline + ["r2mm", *variants]
        return [*ours, *(PEERS.get(self.size, ()) if self.peers and not self.classifier else ())]

    def network(self, name: str) -> Any:
        torch.backends.cudnn.benchmark = self.autotune
        if self.peers and name.startswith("yolo"):
            use_ultralytics(self.peers)
            from ultralytics.nn.tasks import DetectionModel

            network = DetectionModel(f"{name}.yaml", nc=self.classes, verbose=False)
        elif name == "baseline":
            network = literal.r2net_classifier(self.size) if self.classifier else literal.SBDet(self.size, self.classes)
        elif self.classifier:
            network = timm.create_model(f"r2net_{self.size}")
        else:
            network = sbdet(self.size, self.classes, name == "exact" or self.size == "t", with_cp=name == "with_cp")
        return network.to(self.device)

    def milliseconds(self, make_work: Callable[["Case", str], Work], names: Sequence[str]) -> dict[str, float]:
        makers = {name: partial(make_work, self, name) for name in names}
        seconds = isolated(makers, self.rounds, 3 if self.device.type == "cuda" else 2, self.clock)
        return {name: 1000 * value for name, value in seconds.items()}


def _loss(model: nn.Module, images: Tensor, half: bool) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
        outputs = getattr(model, "replay", getattr(model, "maps", model))(images)
    return sum(output.float().mean() for output in tree_leaves(outputs) if output.requires_grad)


def train_step(model: nn.Module, images: Tensor, half: bool) -> None:
    model.zero_grad()
    _loss(model, images, half).backward()


def _training(case: Case, name: str) -> Work:
    model = case.network(name)
    if name.startswith("yolo"):  # channels-last memory is faster for them too
        model.to(memory_format=torch.channels_last)
    elif name == "r2mm" and case.device.type == "cuda":  # as `r2mm train` runs it
        model.replay = GraphReplay(model, "forward" if case.classifier else "maps")
    return partial(train_step, model, case.images(), case.half)


def _saved_mib(case: Case, name: str) -> float:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _loss(*_training(case, name).args)  # type: ignore[attr-defined]
    return sum(storage.nbytes() for storage in storages.values()) / 2**20


def _peak_mib(case: Case, name: str) -> float:
    """Of the second step: the first includes cuDNN's trials, and the second the capture of any graph."""
    (step := _training(case, name))()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def training(case: Case) -> Iterator[Row]:
    """Forward and backward."""
    on_gpu = case.device.type == "cuda"
    names = case.contenders(variants=["with_cp"] * (case.size == "n" and not case.classifier) + ["no graphs"] * on_gpu)
    yield f"{case.name('train step', 'bfloat16')} (ms)", case.milliseconds(_training, names)
    what, measure = ("peak memory", _peak_mib) if on_gpu else ("saved activations", _saved_mib)
    yield f"  its {what} (MiB)", {name: measure(case, name) for name in names}
    torch.cuda.empty_cache()  # for the next row's processes


def _prediction_dtype(case: Case) -> torch.dtype:
    return (torch.float16 if case.device.type == "cuda" else torch.bfloat16) if case.half else torch.float32


def _prediction(case: Case, name: str) -> Work:
    dtype, model = _prediction_dtype(case), case.network(name).eval()
    images = case.images().to(dtype, memory_format=torch.channels_last)
    if name == "baseline":
        model, images = model.to(dtype), images.contiguous()
    elif name.startswith("yolo"):
        model = model.fuse(verbose=False).to(dtype, memory_format=torch.channels_last)
    else:
        model = TorchRuntime(model, case.device, case.half).network
    return torch.inference_mode()(lambda: model(images))


def prediction(case: Case) -> Iterator[Row]:
    """The times of r2mm and the peers include decoding the boxes; the baseline's does not."""
    names = case.contenders(variants=[] if case.classifier else ["exact"])
    precision = str(_prediction_dtype(case)).removeprefix("torch.")
    yield f"{case.name('prediction', precision)} (ms)", case.milliseconds(_prediction, names)


@torch.no_grad()
def _graph(case: Case, name: str) -> bytes:
    """Ours takes any size, as ``r2mm export`` writes it. A peer's is fixed to this one, as is its default."""
    model = case.network(name).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name == "r2mm":
            return to_onnx(
                model, ModelCard("classify" if case.classifier else "detect", [], {}, ModelInput(case.pixels))
            )
        head = model.fuse(verbose=False).model[-1]
        head.export, head.format = True, "onnx"
        torch.onnx.export(model, (case.images(),), buffer := io.BytesIO(), input_names=["images"], dynamo=False)
    return buffer.getvalue()


def _session(graphs: dict[str, bytes], runtime: str, case: Case, name: str) -> Work:
    return partial(onnx_session(graphs[name], runtime), case.images().numpy())


def exported(case: Case) -> Iterator[Row]:
    graphs = {name: _graph(case, name) for name in case.contenders(baseline=False)}
    for runtime in ("onnxruntime", "openvino"):
        figures = case.milliseconds(partial(_session, graphs, runtime), list(graphs))
        yield f"{case.name(f'in {runtime}', 'float32')} (ms)", figures
