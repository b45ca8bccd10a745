"""Networks alone, without loss or NMS: r2mm, the paper's transcription, and Ultralytics' models."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import r2mm
from benchmarks import literal
from benchmarks.peer import use_ultralytics
from benchmarks.timing import interleaved
from r2mm.checkpoints.files import ModelCard
from r2mm.inference.export import to_onnx
from r2mm.inference.runtimes import onnx_session
from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.detector import sbdet

PEERS = ("yolov8n", "yolov8s", "yolov8m", "yolo26n")
Row = tuple[str, dict[str, float]]  # what was measured, and each contender's figure


@dataclass
class Case:
    device: torch.device
    size: str
    batch: int
    pixels: int
    half: bool
    rounds: int
    peers: Path | None = None
    classifier: bool = False

    def images(self) -> Tensor:
        return torch.rand(self.batch, 3, self.pixels, self.pixels, device=self.device)

    def name(self, work: str, precision: str) -> str:
        model = "R2Net" if self.classifier else "SBDet"
        return f"{model}-{self.size} {work}, {self.batch}×{self.pixels}², {precision if self.half else 'float32'}"

    def ours(self, **options: object) -> nn.Module:
        model = timm.create_model(f"r2net_{self.size}") if self.classifier else sbdet(self.size, **options)
        return model.to(self.device)

    def baseline(self) -> nn.Module:
        return (literal.r2net_classifier if self.classifier else literal.SBDet)(self.size).to(self.device)

    def others(self) -> dict[str, nn.Module]:
        """Ultralytics' networks."""
        if not self.peers or self.classifier or self.size != "n":
            return {}
        use_ultralytics(self.peers)
        from ultralytics.nn.tasks import DetectionModel

        return {name: DetectionModel(f"{name}.yaml", verbose=False).to(self.device) for name in PEERS}


def _loss(model: nn.Module, images: Tensor, half: bool) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
        outputs = getattr(model, "replay", getattr(model, "maps", model))(images)
    return sum(output.float().mean() for output in tree_leaves(outputs) if output.requires_grad)


def train_step(model: nn.Module, images: Tensor, half: bool) -> None:
    model.zero_grad()
    _loss(model, images, half).backward()


def _saved_mib(model: nn.Module, images: Tensor, half: bool) -> float:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _loss(model, images, half)
    return sum(storage.nbytes() for storage in storages.values()) / 2**20


def _peak_mib(step: Callable[[], None]) -> float:
    """Of the second step: the first includes cuDNN's trials, and the second the capture of any graph."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _milliseconds(contenders: dict[str, Callable[[], object]], case: Case) -> dict[str, float]:
    warm_up = 3 if case.device.type == "cuda" else 1
    return {name: 1000 * seconds for name, seconds in interleaved(contenders, case.rounds, warm_up).items()}


def training(case: Case) -> Iterator[Row]:
    """Forward and backward. Peers get channels-last memory, which is faster for them too."""
    peers = {name: model.to(memory_format=torch.channels_last) for name, model in case.others().items()}
    models, images = {"baseline": case.baseline(), "r2mm": case.ours(), **peers}, case.images()
    if case.size == "n" and not case.classifier:
        models["with_cp"] = case.ours(with_cp=True)
    if images.is_cuda:  # as `r2mm train` runs it
        models["no graphs"] = case.ours()
        models["r2mm"].replay = GraphReplay(models["r2mm"], "forward" if case.classifier else "maps")
    steps = {name: partial(train_step, model, images, case.half) for name, model in models.items()}
    if images.is_cuda:
        memory = {name: _peak_mib(step) for name, step in steps.items()}
    yield f"{case.name('train step', 'bfloat16')} (ms)", _milliseconds(steps, case)
    if images.is_cuda:
        yield "  its peak memory (MiB)", memory
    else:
        yield "  its saved activations (MiB)", {name: _saved_mib(m, images, case.half) for name, m in models.items()}


@torch.no_grad()
def prediction(case: Case) -> Iterator[Row]:
    """r2mm's time includes decoding the boxes; the baseline's does not."""
    dtype = (torch.float16 if case.device.type == "cuda" else torch.bfloat16) if case.half else torch.float32
    images = case.images().to(dtype)
    fast = images.contiguous(memory_format=torch.channels_last)
    fused = {"r2mm": case.ours()} | ({} if case.classifier else {"exact": case.ours(exact=True)})
    runs = {"baseline": partial(case.baseline().to(dtype).eval(), images)}
    runs |= {name: partial(r2mm.fuse(model.to(dtype)), fast) for name, model in fused.items()}
    for name, model in case.others().items():
        runs[name] = partial(model.eval().fuse(verbose=False).to(dtype, memory_format=torch.channels_last), fast)
    yield f"{case.name('prediction', str(dtype).removeprefix('torch.'))} (ms)", _milliseconds(runs, case)


@torch.no_grad()
def exported(case: Case) -> Iterator[Row]:
    card = ModelCard("classify" if case.classifier else "detect", [], {}, case.pixels)
    graphs, images = {"r2mm": to_onnx(case.ours().eval(), card)}, case.images()
    for name, model in case.others().items():
        model.eval().fuse(verbose=False).model[-1].export = True
        model.model[-1].format = "onnx"
        torch.onnx.export(model, (images,), buffer := io.BytesIO(), input_names=["images"], dynamo=False)
        graphs[name] = buffer.getvalue()
    for runtime in ("onnxruntime", "openvino"):
        runs = {name: partial(onnx_session(graph, runtime), images.numpy()) for name, graph in graphs.items()}
        yield f"{case.name(f'in {runtime}', 'float32')} (ms)", _milliseconds(runs, case)
