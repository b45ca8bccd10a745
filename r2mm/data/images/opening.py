"""Any source of pixels as a Raster."""

import os
import warnings
from typing import Any

import numpy as np
from PIL import Image

from r2mm.data.images.memory import from_array, from_pil, from_tensor
from r2mm.data.images.plain import PlainRaster
from r2mm.data.images.raster import Raster, blamed_on
from r2mm.errors import UserError

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Pillow would warn of odd EXIF data at each reading.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def open_image(source: Any) -> Raster:
    """A path, an array of (H, W) or (H, W, bands), a torch tensor or a PIL image. Only a file's header is read."""
    if isinstance(source, Raster):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_file(os.fspath(source))
    if isinstance(source, np.ndarray):
        return from_array(source)
    if isinstance(source, Image.Image):
        return from_pil(source)
    if hasattr(source, "detach"):
        return from_tensor(source)
    raise UserError(f"an image must be a path, an array, a tensor or a PIL image, not {type(source).__name__}")


def _open_file(path: str) -> Raster:
    with blamed_on(path, "damaged image header"), open(path, "rb") as file:  # noqa: PTH123 (Path is slow)
        start = file.read(32)
        if start[:4] not in _TIFF_SIGNATURES:
            return PlainRaster(path, file, start)
        from r2mm.data.images.tiff import TiffRaster

        return TiffRaster(path)


def check_image(path: str | os.PathLike) -> Raster:
    """As `open_image`, and refuses a file that is cut short."""
    raster = open_image(path)
    raster.check_whole()
    return raster
