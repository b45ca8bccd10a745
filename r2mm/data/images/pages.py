"""Reading a window of one TIFF page. tifffile finds and decodes its tiles or strips, here called pieces."""

import os
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from r2mm.data.images.raster import Window, masked

_CACHE_BYTES = (64 << 20, 768 << 20)  # at first, and at most


class _Cache:
    """Decoded pieces that the next window may need, shared by all the images of a process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pieces: OrderedDict[tuple, np.ndarray] = OrderedDict()
        self._lock, self._size, self._budget = threading.Lock(), 0, _CACHE_BYTES[0]

    def make_room(self, size: int) -> None:
        """Strips span a scene, so all the windows of a row need the same ones."""
        self._budget = max(self._budget, min(size * 3 // 2, _CACHE_BYTES[1]))

    def get(self, key: tuple) -> np.ndarray | None:
        with self._lock:
            if key in self._pieces:
                self._pieces.move_to_end(key)
            return self._pieces.get(key)

    def put(self, key: tuple, piece: np.ndarray) -> None:
        with self._lock:
            if self._pieces.setdefault(key, piece) is piece:
                self._size += piece.nbytes
            while self._size > self._budget:
                self._size -= self._pieces.popitem(last=False)[1].nbytes


_cache = _Cache()
if hasattr(os, "register_at_fork"):  # another thread may hold the lock at that moment
    os.register_at_fork(after_in_child=_cache.reset)


class Page:
    """Opens its file for each reading, so threads and processes share nothing.

    `offset` is where the pixels lie, if that is in one uncompressed run.
    """

    def __init__(self, page: Any, offset: int | None = None) -> None:
        self._page, self._key, self._path = page, page.keyframe, page.parent.filehandle.path
        key = self._key
        if key.shaped[0] > 1:  # or tifffile would decode a JPEG piece of one band as RGB
            key.is_jfif = True
        self._decoder, self.colormap = key.decode, key.colormap  # now, as they need the open file
        self._offset = page.dataoffsets[0] if offset is None and key.is_final else offset
        self.piece = (key.tilewidth, key.tilelength) if key.is_tiled else (key.imagewidth, key.rowsperstrip)
        if self._offset is not None:
            self.piece = (key.imagewidth, 1)

    def is_cut_short(self) -> bool:
        if self._offset is not None:
            end = self._offset + self._key.nbytes
        else:
            end = max(map(sum, zip(self._page.dataoffsets, self._page.databytecounts, strict=True)))
        return end > self._page.parent.filehandle.size

    def read(self, window: Window, neighbours: int = 1) -> np.ndarray:
        """(h, w, samples). The same window is about to be read from `neighbours` pages in all."""
        left, top, right, bottom = window
        apart, _, _, _, together = self._key.shaped
        pixels = np.zeros((bottom - top, right - left, apart, together), self._key.dtype)
        if self._offset is None:
            return self._read_pieces(window, pixels, neighbours)
        stored = self._key.dtype.newbyteorder(self._page.parent.byteorder)
        step = max((16 << 20) // (self._key.imagewidth * apart * together * stored.itemsize), 1)
        for row in range(top, bottom, step):  # what is mapped counts as memory until it is closed
            mapped = np.memmap(self._path, stored, "r", self._offset, self._key.shaped)
            for band, rows in enumerate(mapped[:, 0, row : min(row + step, bottom), left:right]):
                pixels[row - top : row - top + step, :, band] = rows
        return pixels.reshape(*pixels.shape[:2], -1)

    def _read_pieces(self, window: Window, pixels: np.ndarray, neighbours: int) -> np.ndarray:
        left, top, right, bottom = window
        (width, height), (apart, _, image_height, image_width, together) = self.piece, self._key.shaped
        across, down = -(-image_width // width), -(-image_height // height)
        columns, rows = range(left // width, -(-right // width)), range(top // height, -(-bottom // height))
        if right - left < image_width:
            _cache.make_room(len(columns) * width * len(rows) * height * pixels[0, 0].nbytes * neighbours)
        absent = None
        with Path(self._path).open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            version = (self._path, status.st_ino, status.st_mtime_ns, status.st_size)
            for band, row, column in ((b, r, c) for b in range(apart) for r in rows for c in columns):
                x, y, index = column * width, row * height, (band * down + row) * across + column
                x0, y0, x1, y1 = max(x, left), max(y, top), min(x + width, right), min(y + height, bottom)
                target = np.s_[y0 - top : y1 - top, x0 - left : x1 - left, band]
                offset, length = self._page.dataoffsets[index], self._page.databytecounts[index]
                if not offset or not length:  # a sparse file leaves out its empty pieces
                    absent = np.zeros(pixels.shape, bool) if absent is None else absent
                    absent[target] = True
                    continue
                if (piece := _cache.get((version, offset))) is None:
                    file.seek(offset)
                    piece = self._decode(file.read(length), length, index)
                    if (x0, y0, x1, y1) != (x, y, min(x + width, image_width), min(y + height, image_height)):
                        _cache.put((version, offset), piece)
                pixels[target] = piece[y0 - y : y1 - y, x0 - x : x1 - x]
        shape = (*pixels.shape[:2], apart * together)
        return pixels.reshape(shape) if absent is None else masked(pixels.reshape(shape), absent.reshape(shape))

    def _decode(self, data: bytes, length: int, index: int) -> np.ndarray:
        if len(data) < length:
            raise ValueError("the file ends early")
        return self._decoder(data, index, jpegtables=self._page.jpegtables, jpegheader=self._key.jpegheader)[0][0]
