"""What every image has in common, whether it is a file or an array."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import cv2
import numpy as np

from r2mm.errors import UserError

if TYPE_CHECKING:
    from r2mm.data.images.georeference import Georeference

MAX_PIXELS = 1_000_000_000  # of what is decoded in one piece
BLOCK_VALUES = 1 << 23  # read at a time, in a pass over a whole image
_FILL = -9999  # the usual no-data value, whose tag is often lost
Window = tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive

_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation: cv2.flip's code, after any transpose


class Raster:
    """An image of which only the header has been read. It holds no open file, and can be pickled.

    Attributes:
        width, height: After EXIF orientation.
        is_colour: Whether the bands begin with red, green and blue.
        has_alpha: Whether the last of four bands is said to be alpha.
        may_mislabel_alpha: Whether that band may be a measurement all the same, as in a TIFF from GDAL.
        is_windowed: Whether it is a file of which a window can be read without the rest.
        planes: Where each plane of a stack lies, such as ``{"z": 0}``. A flat image has ``[{}]``.
        series: The name of the stack or the video that it is one image of.
    """

    is_colour = False
    has_alpha = False
    may_mislabel_alpha = False
    is_windowed = False
    series: str | None = None
    piece = (1, 1)  # the width and height of what is stored together

    def __init__(self, name: str, width: int, height: int, bands: int, dtype: np.dtype, orientation: int = 1) -> None:
        self.name, self.bands, self.dtype = name, bands, dtype
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        self.width, self.height = (height, width) if self.orientation > 4 else (width, height)
        self.planes: list[dict[str, int]] = [{}]

    @cached_property
    def georeference(self) -> "Georeference | None":
        return None

    @property
    def pixel_size(self) -> float | None:
        """In metres, where the file really states it."""
        return self.georeference.pixel_size(self.width, self.height) if self.georeference else None

    def plane(self, index: int) -> "Raster":
        return [self][index]

    def alpha_as_band(self) -> "Raster":
        """The image for a model that takes its fourth band, which then marks no pixel as no-data."""
        return self

    def projection(self, kind: str) -> "Raster":
        """The "max" or "mean" of all the planes."""
        if kind not in ("max", "mean"):
            raise UserError(f"a projection is 'max' or 'mean', not {kind!r}")
        return _Projection(self, kind) if len(self.planes) > 1 else self

    def read(self, window: Window | None = None) -> np.ndarray:
        """(h, w, bands) at the image's own depth: a masked array if some of it is no-data."""
        self.refuse_stack()
        left, top, right, bottom = window = self.inside(window)
        self.refuse_size(right - left, bottom - top)
        pixels = self._read(window)
        if pixels.dtype.kind in "if":
            values = np.asarray(pixels)
            limit = min(1e38, float(np.finfo(np.result_type(values, np.float16)).max))  # beyond it are fill values
            if not _FILL < float(values.min()) <= float(values.max()) <= limit:
                return masked(pixels, ~(np.abs(values) <= limit) | (values == np.float32(_FILL)))
        return pixels

    def _read(self, window: Window) -> np.ndarray:
        raise NotImplementedError

    def check_whole(self) -> None:
        """Refuse a file that is cut short, without decoding it."""

    def inside(self, window: Window | None) -> Window:
        left, top, right, bottom = (0, 0, self.width, self.height) if window is None else map(int, window)
        if not (0 <= left < right <= self.width and 0 <= top < bottom <= self.height):
            raise ValueError(f"{window} is no (left, top, right, bottom) inside {self.width} × {self.height}")
        return left, top, right, bottom

    def blocks(self) -> Iterator[Window]:
        """Windows of a bounded size that cover the image, and cut few of its stored pieces."""
        pixels = BLOCK_VALUES // self.bands
        width = min(max(int(pixels**0.5) // self.piece[0], 1) * self.piece[0], self.width)
        height = max(pixels // width, 1)
        height = height // self.piece[1] * self.piece[1] or height
        for top in range(0, self.height, height):
            for left in range(0, self.width, width):
                yield left, top, min(left + width, self.width), min(top + height, self.height)

    def refuse_stack(self) -> None:
        if len(self.planes) > 1:
            raise UserError(
                f"{self.name}: a stack of {len(self.planes)} planes ({', '.join(self.planes[0])}), so labels on it "
                "are ambiguous; save each plane, or a projection, as its own image"
                + "; if the pages are channels, mark them so, as OME-TIFF and ImageJ do"
                * ("page" in self.planes[0])
            )

    def refuse_size(self, width: int, height: int) -> None:
        if width * height > MAX_PIXELS:
            raise UserError(
                f"{self.name}: {width} × {height} is over the limit of {MAX_PIXELS:,} pixels "
                "that are decoded at once; a tiled TIFF is read by window"
            )

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Apply the orientation to pixels as they are stored."""
        if self.orientation == 1:
            return pixels
        if type(pixels) is np.ndarray and pixels.dtype == np.uint8 and pixels.shape[2] == 3:  # photos: much faster
            pixels = cv2.transpose(pixels) if self.orientation > 4 else np.ascontiguousarray(pixels)
            return cv2.flip(pixels, _FLIPS[self.orientation], dst=pixels) if self.orientation in _FLIPS else pixels
        pixels = pixels.swapaxes(0, 1) if self.orientation > 4 else pixels
        flip = _FLIPS.get(self.orientation)
        return pixels[:: -1 if flip in (0, -1) else 1, :: -1 if flip in (1, -1) else 1]

    def stored(self, window: Window) -> Window:
        """Where a window lies before the orientation is applied."""
        left, top, right, bottom = window
        flip = _FLIPS.get(self.orientation)
        if flip in (1, -1):
            left, right = self.width - right, self.width - left
        if flip in (0, -1):
            top, bottom = self.height - bottom, self.height - top
        return (top, left, bottom, right) if self.orientation > 4 else (left, top, right, bottom)


class _Projection(Raster):
    def __init__(self, stack: Raster, kind: str) -> None:
        dtype = stack.dtype if kind == "max" or stack.dtype == np.uint8 else np.result_type(stack.dtype, np.float32)
        super().__init__(stack.name, stack.width, stack.height, stack.bands, dtype)
        self.is_colour, self.has_alpha = stack.is_colour, stack.has_alpha
        self.is_windowed, self.piece = stack.is_windowed, stack.piece
        self._stack, self._kind = stack, kind

    @cached_property
    def georeference(self) -> "Georeference | None":
        return self._stack.georeference

    @property
    def pixel_size(self) -> float | None:
        return self._stack.pixel_size

    def _read(self, window: Window) -> np.ndarray:
        shape = (window[3] - window[1], window[2] - window[0], self.bands)
        combine, start = (np.maximum, -np.inf) if self._kind == "max" else (np.add, 0.0)
        result, counts = np.full(shape, start), np.zeros(shape, np.int32)
        for index in range(len(self._stack.planes)):
            pixels = self._stack.plane(index).read(window)
            valid = ~np.ma.getmask(pixels)
            combine(result, np.asarray(pixels), out=result, where=valid)
            counts += valid
        result[counts == 0] = 0
        if self._kind == "mean":
            result /= counts.clip(1)
        return masked((result if self.dtype.kind == "f" else result.round()).astype(self.dtype), counts == 0)


def masked(pixels: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Mark more values as no-data. Pixels with none stay a plain array, which is faster."""
    if not missing.any():
        return pixels
    return np.ma.MaskedArray(np.asarray(pixels), np.ma.getmaskarray(pixels) | missing)


@contextmanager
def blamed_on(name: str, problem: str) -> Iterator[None]:
    """Name the file in whatever a decoder raises: each has error classes of its own."""
    try:
        yield
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{name}: there is not enough memory to decode it") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"{problem} ({' '.join(str(error).split())[:120]})"
        raise UserError(f"{name}: {reason}") from error
