"""What a TIFF's pages mean: bands, planes of a stack, a mask, or smaller copies that do not count."""

import math
import os
import re
from typing import Any, NamedTuple

import numpy as np
import tifffile

from r2mm.data.images.pages import Page
from r2mm.errors import UserError

_AXIS_NAMES = {"Z": "z", "T": "t"}
_METRES = {"m": 1, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "micron": 1e-6, "microns": 1e-6, "nm": 1e-9, "å": 1e-10}


class Layout(NamedTuple):
    key: Any  # the first page, whose tags hold for all
    planes: list[dict[str, int]]
    pages: list[list[Page]]  # of each plane, one for each channel
    mask: Page | None
    pixel_size: float | None
    is_sideways: bool = False  # each page is a row of the image, and each of its columns a band


def read_layout(path: str) -> Layout:
    with tifffile.TiffFile(path) as tiff:
        key = tiff.pages.first
        if key.imagedepth > 1:
            raise UserError(f"{path}: a volume in one page; save it as a stack of pages")
        if _has_lost_pages(tiff):
            raise UserError(f"{path}: the TIFF data is cut short")
        if not tiff.pages.is_multipage and not key.is_imagej and not key.is_ome:
            return Layout(key, [{}], [[Page(key)]], _mask_beside(path), None)
        images = [series for series in tiff.series if not series.keyframe.is_mask]
        main = max(images, key=_area)
        key = main.keyframe
        alike = [series for series in images if (series.shape, series.dtype) == (main.shape, main.dtype)]
        if any(_area(series) * 2 > _area(main) for series in images if series not in alike):
            raise UserError(f"{path}: several images of different sizes or kinds; save each as its own file")
        pages = [page for series in alike for page in _pages(path, series)]
        outer = len(main.shape) - len(key.shape)
        axes, shape = "R" + main.axes[:outer], (len(alike), *main.shape[:outer])
        if main.size != math.prod(shape[1:]) * key.size:
            axes, shape = "Q", (len(pages),)
        if key.is_imagej and (tiff.imagej_metadata or {}).get("images", 1) > len(pages) * key.samplesperpixel:
            raise UserError(f"{path}: the TIFF data is cut short")
        planes, order = _planes(axes, shape)
        masks = [series.keyframe for series in tiff.series if series.keyframe.is_mask and _area(series) == _area(main)]
        # tifffile saves an (H, W, bands) array so, unless it is told that the last axis is bands.
        is_sideways = main.axes == "QYX" and len(alike) == 1 and main.shape[2] <= 16 < min(main.shape[:2])
        return Layout(
            key,
            planes,
            [[pages[index] for index in channels] for channels in order],
            Page(masks[0]) if masks else _mask_beside(path),
            _pixel_size(tiff),
            is_sideways,
        )


def _has_lost_pages(tiff: tifffile.TiffFile) -> bool:
    """Whether the last page points past the end of the file. tifffile only logs that, and gives fewer pages."""
    file, place = tiff.filehandle, tiff.pages.next_page_offset
    file.seek(place or file.size)
    return int.from_bytes(file.read(tiff.tiff.offsetsize), "little" if tiff.byteorder == "<" else "big") > file.size - 2


def _area(series: Any) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _pages(path: str, series: Any) -> list[Page]:
    key = series.keyframe
    if series.is_truncated:  # ImageJ lists only the first page of a large stack
        return [Page(key, series.dataoffset + index * key.nbytes) for index in range(series.size // key.size)]
    pages = list(series)
    if any(page is None for page in pages):
        raise UserError(
            f"{path}: some of its planes are missing: it is cut short, or they are in files that are absent"
        )
    return [Page(page) for page in pages]


def _planes(axes: str, shape: tuple[int, ...]) -> tuple[list[dict[str, int]], list[list[int]]]:
    """Each plane's place in the stack, and the numbers of its pages."""
    channels = [index for index, axis in enumerate(axes) if axis in "CS"]
    others = [index for index in range(len(axes)) if index not in channels]
    order = np.arange(math.prod(shape)).reshape(shape).transpose(others + channels)
    sizes: dict[str, int] = {}
    for index in others:
        if shape[index] > 1:
            name = _AXIS_NAMES.get(axes[index], "page")
            sizes[name if name not in sizes else f"{name}{index}"] = shape[index]
    planes = [dict(zip(sizes, place, strict=True)) for place in np.ndindex(*sizes.values())]
    return planes, order.reshape(len(planes), -1).tolist()


def _mask_beside(path: str) -> Page | None:
    """GDAL before 3.9 saves a mask as a second TIFF."""
    if not os.path.exists(f"{path}.msk"):  # noqa: PTH110 (Path is slow)
        return None
    with tifffile.TiffFile(f"{path}.msk") as tiff:
        return Page(tiff.pages.first)


def _pixel_size(tiff: tifffile.TiffFile) -> float | None:
    """From a microscope's metadata. The resolution tags alone are mostly a default of 72 dpi."""
    key = tiff.pages.first
    if tiff.is_ome:
        from defusedxml.ElementTree import fromstring

        pixels = fromstring(tiff.ome_metadata).find(".//{*}Pixels")
        size, unit = float(pixels.get("PhysicalSizeX", 0)), pixels.get("PhysicalSizeXUnit", "um")
    elif tiff.is_imagej and "XResolution" in key.tags and key.resolution[0]:
        size, unit = 1 / key.resolution[0], str((tiff.imagej_metadata or {}).get("unit"))
    elif key.is_svs and (stated := re.search(r"MPP = ([\d.]+)", key.description)):
        size, unit = float(stated[1]), "um"
    else:
        return None
    for micro in ("\\u00b5", "µ", "μ"):
        unit = unit.lower().replace(micro, "u")
    return size * _METRES.get(unit, 0) or None
