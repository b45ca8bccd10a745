"""Image files as 8-bit RGB arrays. Pillow reads the headers and OpenCV the pixels."""

import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import cv2
import numpy as np
from PIL import BmpImagePlugin, Image, ImageOps, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES as TIFF_SIGNATURES
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as TiffPage

from r2mm.errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
MAX_PIXELS = 1_000_000_000  # just under OpenCV's own limit
Intensity = tuple[float, float]  # the values that become 0 and 255

# Called directly, as Image.open has a pixel limit of its own that only a global can change.
_PLUGINS: dict[bytes, Callable[[BinaryIO], Image.Image]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
_RAW = ((1, 1), (2, 3), (2, 4))  # a TIFF's photometric code and bands: grey, RGB, RGBA
_END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation: cv2.flip's code, after any transpose
_PIXELS_AT_ONCE = 1 << 20
_IMREAD_FILLS = (cv2.getVersionMajor(), cv2.getVersionMinor()) >= (5, 0)

Item = TypeVar("Item")

# Both libraries would warn of odd metadata, as in any GeoTIFF, at each reading. What fails is raised here.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
if "OPENCV_LOG_LEVEL" not in os.environ and hasattr(cv2.utils, "logging"):
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_FATAL)


class RawPixels(NamedTuple):
    """Where an uncompressed TIFF keeps its pixels in one piece."""

    offset: int
    dtype: str
    bands: int
    planar: bool


class Header(NamedTuple):
    format: str
    width: int  # after orientation, like the height
    height: int
    orientation: int
    deep: bool  # more than 8 bits in a channel
    length: int = 0  # of the whole file, where the header implies it
    raw: RawPixels | None = None


def list_files(folder: str | Path) -> Iterator[str]:
    """Every visible file under a folder. Links are followed, except those that lead in a circle."""

    def walk(directory: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(directory)) in above:
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{directory}: {error.strerror}") from None
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found"):
                yield from walk(entry.path, above | {real}) if entry.is_dir() else [entry.path]

    return walk(str(folder), frozenset())


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_images(folder: str | Path) -> list[Path]:
    """The images under a folder, at any depth, sorted."""
    return [Path(path) for path in list_files(folder) if is_image(path)]


def read_header(path: str | Path) -> Header:
    """What an image file says about itself. Refuses stacks, extra bands and too many pixels."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (Path is slow)
            start = file.read(32)
            header = _tiff_header(file, start) if start[:4] in TIFF_SIGNATURES else _plain_header(file, start)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (OSError, SyntaxError, ValueError, LookupError, TypeError, struct.error) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or 'damaged image header'}") from None
    if header.width * header.height > MAX_PIXELS:
        raise UserError(f"{path}: {header.width} × {header.height} is over the limit of {MAX_PIXELS:,} pixels")
    return header._replace(width=header.height, height=header.width) if header.orientation > 4 else header


def _plain_header(file: BinaryIO, start: bytes) -> Header:
    plugin = next((plugin for signature, plugin in _PLUGINS.items() if start.startswith(signature)), None)
    if plugin is None:
        raise UserError("not a JPEG, PNG, TIFF, BMP or WebP image" if start else "the file is empty")
    file.seek(0)
    image = plugin(file)
    if getattr(image, "n_frames", 1) > 1:
        raise UserError("a stack of several frames; save each frame as its own image")
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):  # viewers ignore a damaged EXIF block too
        exif.load(image.info.get("exif", b""))
    deep = image.format == "PNG" and start[24] > 8  # Pillow calls 16-bit colour plain RGB
    length = int.from_bytes(start[2:6], "little") if image.format == "BMP" else 0
    return Header(str(image.format), image.width, image.height, _orientation(exif), deep, length)


def _tiff_header(file: BinaryIO, start: bytes) -> Header:
    """Read from the tags, because Pillow opens neither float colour nor images of many bands."""

    def page_at(offset: int | None = None) -> TiffPage:
        page = TiffPage(start[: 16 if start[2] == 43 else 8])  # BigTIFF has a longer header
        file.seek(offset or page.next)
        page.load(file)
        return page

    page = page_at()
    width, height = page[Tag.ImageWidth], page[Tag.ImageLength]
    # A smaller second page is a thumbnail or a level of a pyramid.
    if page.next and page_at(page.next).get(Tag.ImageWidth) == width:
        raise UserError("a stack of several pages; save each page, or a projection, as its own image")
    bands = page.get(Tag.SamplesPerPixel, 1)
    colours = {2: 3, 5: 4, 6: 3, 8: 3}.get(page.get(Tag.PhotometricInterpretation, 1), 1)
    alpha = page.get(Tag.ExtraSamples) != (0,)
    if bands > colours + alpha:
        raise UserError(f"{bands} bands that are not grey or RGB with alpha; save one band, or three as RGB")
    bits, planar = page.get(Tag.BitsPerSample, (1,))[0], page.get(Tag.PlanarConfiguration) == 2
    starts, lengths = page.get(Tag.StripOffsets, ()), page.get(Tag.StripByteCounts, ())
    ends = tuple(map(sum, zip(starts, lengths, strict=False)))
    is_plain = page.get(Tag.Compression, 1) == 1 and (page.get(Tag.PhotometricInterpretation), bands) in _RAW
    raw = None
    if is_plain and ends and starts[1:] == ends[:-1] and bits in (8, 16, 32, 64) and _orientation(page) == 1:
        kind = {2: "i", 3: "f"}.get(page.get(Tag.SampleFormat, (1,))[0], "u")
        raw = RawPixels(starts[0], f"{'<' if start[:2] == b'II' else '>'}{kind}{bits // 8}", bands, planar)
    elif planar and bands > 1 and bits > 8:
        raise UserError(f"{bits}-bit bands stored apart; save the image interleaved by pixel")
    return Header("TIFF", width, height, _orientation(page), bits > 8, max(ends, default=0), raw)


def _orientation(tags: Image.Exif | TiffPage) -> int:
    orientation = tags.get(Tag.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def check_image(path: str) -> Header:
    """The header, after a cheap look for the end of the file: decodes only what seems cut short."""
    header = read_header(path)
    if not _seems_whole(path, header):
        _decode(path, header)
    return header


def _seems_whole(path: str | Path, header: Header) -> bool:
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(max((length := file.seek(0, os.SEEK_END)) - 64, 0))
        return length >= header.length and _END_MARKERS.get(header.format, b"") in file.read()


def _decode(path: str | Path, header: Header) -> np.ndarray:
    """(H, W) or (H, W, bands) in RGB order, as stored and at the file's own depth."""
    with suppress(cv2.error, ValueError):
        pixels = _read_raw(path, header, header.raw) if header.raw else _read_with_opencv(str(path), header)
        if pixels is not None:
            return pixels
    raise UserError(f"{path}: the {header.format} data is cut short or cannot be decoded")


def _read_raw(path: str | Path, header: Header, raw: RawPixels) -> np.ndarray:
    """OpenCV would take three times the memory for these, and scramble deep bands stored apart."""
    count = header.height * header.width * raw.bands
    values = np.fromfile(path, raw.dtype, count, offset=raw.offset)
    if raw.planar:
        return values.reshape(raw.bands, header.height, header.width).transpose(1, 2, 0)
    return values.reshape(header.height, header.width, raw.bands)


def _read_with_opencv(path: str, header: Header) -> np.ndarray | None:
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH if header.deep else cv2.IMREAD_COLOR
    flags |= cv2.IMREAD_IGNORE_ORIENTATION
    # imread can fill our array, where imdecode makes a second. But it pads a JPEG that is cut short,
    # and cannot open every path.
    can_open = path.isascii() or (os.name == "posix" and path.isprintable())
    if _IMREAD_FILLS and can_open and not header.deep and header.orientation == 1 and _seems_whole(path, header):
        pixels = cv2.imread(path, np.empty((header.height, header.width, 3), np.uint8), flags)
    else:
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None or pixels.ndim == 2:
        return pixels
    if header.deep:
        return pixels[..., 2::-1]
    for rows in _row_blocks(pixels):
        pixels[rows] = cv2.cvtColor(pixels[rows], cv2.COLOR_BGR2RGB)
    return pixels


def _row_blocks(pixels: np.ndarray) -> list[slice]:
    """Working block by block keeps temporary copies small."""
    step = max(_PIXELS_AT_ONCE // pixels.shape[1], 1)
    return [slice(top, top + step) for top in range(0, len(pixels), step)]


def read_image(path: str | Path, intensity: Intensity | None = None) -> np.ndarray:
    """uint8 RGB (H, W, 3), upright. `intensity` scales deep images and leaves 8-bit ones alone."""
    header = read_header(path)
    pixels = as_rgb(_decode(path, header), intensity)
    if header.format == "TIFF":  # OpenCV turns these whatever it is told
        return pixels
    if header.orientation > 4:
        pixels = cv2.transpose(pixels)
    if header.orientation in _FLIPS:
        cv2.flip(pixels, _FLIPS[header.orientation], dst=pixels)
    return pixels


def as_rgb(image: np.ndarray | Image.Image, intensity: Intensity | None = None) -> np.ndarray:
    """As `read_image`, for a PIL image or an array that is (H, W) or (H, W, 1, 3 or 4) in RGB order."""
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        image = np.array(upright if upright.mode.startswith(("I", "F")) else upright.convert("RGB"))
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(f"an image must be H × W, or H × W × 1, 3 or 4, but its shape is {image.shape}")
    pixels = pixels[..., :3]
    if pixels.dtype == bool:
        pixels = _scale(pixels, (0, 1))
    elif pixels.dtype != np.uint8:
        pixels = _scale(pixels, intensity or _bit_range(pixels))
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)


def _bit_range(pixels: np.ndarray) -> Intensity:
    """The smallest usual range that holds the values: 0 to 1, or that of 8, 9, 10... bits."""
    is_float = pixels.dtype.kind == "f"
    finite = np.isfinite(pixels) if is_float else True
    low, high = float(pixels.min(initial=0, where=finite)), float(pixels.max(initial=0, where=finite))
    # Resampling leaves some values of a 0-to-1 image a little over 1.
    return low, 1.0 if is_float and high < 2 else 2.0 ** max(int(high).bit_length(), 8) - 1


def _scale(pixels: np.ndarray, intensity: Intensity) -> np.ndarray:
    low, high = intensity
    scaled = np.empty(pixels.shape, np.uint8)
    for rows in _row_blocks(pixels):
        block = pixels[rows].astype(np.float32).clip(low, high)
        scaled[rows] = np.nan_to_num((block - low) * (255 / (high - low))).round()
    return scaled


def _spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    """At most `count` items, evenly spaced."""
    return items[:: max(-(-len(items) // count), 1)]


def measure_intensity(paths: Iterable[str | Path]) -> Intensity | None:
    """One range for all the deep images of a set, or None if it is 8-bit. A few hot pixels are cut."""
    headers = [(path, read_header(path)) for path in _spread(sorted(map(str, paths)), 2000)]
    values = [np.empty(0)]
    for path, header in _spread([entry for entry in headers if entry[1].deep], 32):
        step = max(int((header.width * header.height) ** 0.5) // 256, 1)
        sample = np.atleast_3d(_decode(path, header))[::step, ::step, :3]
        values.append(sample[np.isfinite(sample)])
    pooled = np.concatenate(values)
    if not pooled.size:
        return None
    low, high = np.percentile(pooled, [0.05, 99.95]).tolist()
    if high == low:  # nearly all is background
        high = float(pooled.max())
    return low, high if high > low else low + 1


def write_image(path: str | Path, rgb: np.ndarray) -> None:
    """Save uint8 RGB in the format that the suffix names."""
    path = Path(path)
    if not is_image(path.name):
        raise UserError(f"{path}: an image's name must end in one of {', '.join(IMAGE_SUFFIXES)}")
    suffix = path.suffix.lower().replace(".jfif", ".jpg")
    encoded, data = cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    if not encoded:
        raise UserError(f"{path}: {rgb.shape[1]} × {rgb.shape[0]} is too large for this format; use PNG")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.data)
