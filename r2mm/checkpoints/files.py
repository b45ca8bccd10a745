"""Checkpoints as plain data: weights, and a card that says how to use them."""

import hashlib
import io
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from r2mm.checkpoints.unpickling import data_only_loading
from r2mm.errors import UserError

FORMAT_VERSION = 1
CARD_KEY = "r2mm"
SHIPPED_WEIGHTS = Path(__file__).parents[1] / "weights"
State = dict[str, Tensor]


@dataclass(frozen=True)
class ModelCard:
    """All that prediction needs besides the weights.

    Attributes:
        task: ``'detect'`` or ``'classify'``.
        model: An mmdet model config, or a classifier's ``name`` in timm and its ``options``.
        input_size: A detector's long side, or the side of a classifier's square.
        exact: Resize and pad in the way that commutes with a quarter turn.
        intensity: The raw values that become 0 and 255, for images deeper than 8 bits.
        short_side: A further limit on the short side, which mmdet's pipelines may set.
        tile_scale: If set, run on overlapping tiles at this fixed scale, and not on the whole image.
        tile_overlap: In the network's pixels.
        crop: The share of the short side that a classifier sees.
        held_out: The ``digest`` of the images that the run took out of its training split for validation.
    """

    task: str
    classes: list[str]
    model: dict[str, Any]
    input_size: int
    exact: bool = False
    intensity: tuple[float, float] | None = None
    short_side: int | None = None
    tile_scale: float | None = None
    tile_overlap: int = 0
    crop: float = 1.0
    held_out: str | None = None

    @property
    def channels(self) -> int:
        return self.model.get("options", {}).get("in_chans", 3)

    def to_plain(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **plain(asdict(self))}

    @classmethod
    def from_plain(cls, stored: Any, source: object) -> "ModelCard":
        try:
            fields = dict(json.loads(stored) if isinstance(stored, str) else stored)
            version = fields.pop("format_version")
            card = cls(**fields) if version == FORMAT_VERSION else None
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{source}: its description of the model is damaged ({error})") from None
        if card is None:
            raise UserError(f"{source} has format version {version}, not {FORMAT_VERSION}: upgrade r2mm")
        return card


def plain(value: Any) -> Any:
    """A copy in built-in containers, with tensors on the CPU, which ``weights_only=True`` can read."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(item) for item in value)
    if isinstance(value, Tensor):
        return value.detach().cpu()
    return value.tolist() if hasattr(value, "tolist") else value


def digest(names: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(names).encode(errors="replace")).hexdigest()[:16]


def shipped_weights() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED_WEIGHTS.glob("*.safetensors"))}


def locate(source: str | Path) -> Path:
    """The file that a path, a URL or the name of shipped weights stands for."""
    if str(source).startswith(("http://", "https://")):
        return _download(str(source))
    path, shipped = Path(source).expanduser(), shipped_weights()
    if path.is_file():
        return path
    if str(source) in shipped:
        return shipped[str(source)]
    hint = "; give its best.pth or last.pth" if path.is_dir() else ""
    raise UserError(f"{source}: {'is a folder' if path.is_dir() else 'no such checkpoint'}{hint}")


def _download(url: str) -> Path:
    name = re.sub(r"[^\w.]", "_", url.partition("?")[0].rpartition("/")[2])[-100:]
    # The whole address tells the copies apart, as every run has a last.pth.
    path = Path(torch.hub.get_dir()) / "checkpoints" / f"{digest([url])}-{name}"
    if path.is_file():
        print(f"using the earlier download {path}", file=sys.stderr)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path))
        except OSError as error:
            raise UserError(f"cannot download {url}: {error}") from None
    return path


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Ours, mmengine's, timm's or a bare state dict, always with ``state_dict``. Runs nothing from the file."""
    path = locate(source)
    if path.suffix == ".pt2":
        raise UserError(f"{source}: opening a torch.export program can run code from it; use the ONNX export")
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {**(file.metadata() or {}), "state_dict": safetensors.torch.load_file(path)}
        with data_only_loading():
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds code ({refused[1]}), which is never run" if refused else "is damaged, or no checkpoint"
        raise UserError(f"{source} {cause}") from None
    if isinstance(stored, dict) and isinstance(stored.get("state_dict"), dict):
        return {**stored, "state_dict": stored.get("state_dict_ema", stored["state_dict"])}
    if isinstance(stored, dict) and stored and all(isinstance(value, Tensor) for value in stored.values()):
        return {"state_dict": stored}
    raise UserError(f"{source} holds no weights")


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Have ``write`` fill a file that replaces ``path`` only once it is whole and on the disk."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; any earlier file is intact") from None
    finally:
        partial.unlink(missing_ok=True)


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    # Through memory, since torch reports a full disk as an error in its zip writer.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(path, lambda partial: partial.write_bytes(buffer.getbuffer()))


def load_weights(model: nn.Module, state: State, source: object) -> None:
    """Load every tensor, or say how the architectures differ."""
    own = model.state_dict()
    differences = {
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in own if key in state and own[key].shape != state[key].shape],
    }
    if found := [f"{len(keys)} {kind}, such as {keys[0]}" for kind, keys in differences.items() if keys]:
        raise UserError(f"{source} is of another architecture; tensors: {'; '.join(found)}")
    model.load_state_dict({**own, **state})
