"""Find, read and write checkpoints, which are plain data."""

import io
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from r2mm.checkpoints.card import digest
from r2mm.checkpoints.unpickling import data_only_loading
from r2mm.errors import UserError

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "weights"
State = dict[str, Tensor]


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


def _check_crc(path: Path) -> None:
    """torch would load a tensor with flipped bits. It writes a sum of 0 if it is told to compute none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (entry := archive.testzip()):
                raise zipfile.BadZipFile(entry)


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Ours, mmengine's, timm's or a bare state dict, always with ``state_dict``. Runs nothing from the file."""
    path = locate(source)
    if path.suffix == ".pt2":
        raise UserError(f"{source}: opening a torch.export program can run code from it; use the ONNX export")
    if path.suffix == ".onnx":
        raise UserError(f"{source} is an ONNX export, which only predicts and tests; give its checkpoint")
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return {**(file.metadata() or {}), "state_dict": safetensors.torch.load_file(path)}
        _check_crc(path)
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


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_bytes(text.encode(errors="replace")))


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
