"""Each way in which GIS and microscopy tools save a TIFF gives the values that were saved."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from r2mm.data.images import check_image, measure_bands, open_image, read_image
from r2mm.errors import UserError

SHARED = Path(__file__).parents[3].parent / "shared" / "data"
TILED = dict(tiled=True, blockxsize=32, blockysize=16)
pytestmark = pytest.mark.filterwarnings("error:.*closed file", "ignore:Dataset has no geotransform")


def noise(*shape, top=4096, dtype=np.uint16):
    return np.random.default_rng(0).integers(1, top, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 5, 16])
@pytest.mark.parametrize(
    "options",
    [{}, dict(interleave="band"), dict(compress="lzw", predictor=2, **TILED), dict(interleave="band", **TILED)],
    ids=["default", "planar", "lzw-tiled", "planar-tiled"],
)
def test_any_bands_and_depth(gdal, dtype, bands, options):
    pixels = noise(41, 70, bands, top=127, dtype=dtype)
    raster = check_image(gdal(pixels, **options))
    assert (raster.height, raster.width, raster.bands, raster.dtype) == (*pixels.shape, pixels.dtype)
    assert_array_equal(raster.read(), pixels)
    assert_array_equal(raster.read((30, 15, 70, 33)), pixels[15:33, 30:70])


@pytest.mark.parametrize("layout", [dict(blockysize=7), TILED, dict(endianness="big", bigtiff="yes")])
@pytest.mark.parametrize("compress", ["none", "lzw", "deflate", "packbits", "zstd", "lzma", "lerc", "lerc_zstd"])
def test_lossless_codecs(gdal, compress, layout):
    pixels = noise(41, 70, 3)
    assert_array_equal(open_image(gdal(pixels, compress=compress, **layout)).read(), pixels)


@pytest.mark.parametrize(
    "options",
    [
        dict(compress="jpeg"),
        dict(compress="jpeg", photometric="ycbcr", **TILED),
        dict(compress="jpeg", interleave="band"),
        dict(compress="webp"),
        dict(driver="COG", blocksize=16, compress="jpeg"),
    ],
)
def test_lossy_codecs_agree_with_gdal(gdal, options):
    y, x = np.mgrid[:41, :70]
    path = gdal(np.dstack([x * 3, y * 5, 200 - x]).astype(np.uint8), **options)
    with rasterio.open(path) as file:
        slack = 4 if "photometric" in options else 2  # JPEG decoders enlarge colour in their own ways
        np.testing.assert_allclose(read_image(path).astype(int), file.read().transpose(1, 2, 0), atol=slack)


@pytest.mark.parametrize("compress", ["none", "lzw"])
@pytest.mark.parametrize("bits", [1, 2, 4, 11, 12])
def test_odd_numbers_of_bits(gdal, bits, compress):
    pixels = noise(9, 13, 1, top=2**bits + 1) - 1
    read = open_image(gdal(pixels.astype(np.uint8 if bits < 8 else np.uint16), nbits=bits, compress=compress)).read()
    assert_array_equal(read, pixels * (255 // (2**bits - 1)) if bits < 8 else pixels)


def test_half_floats(gdal):
    pixels = noise(9, 13, 1, top=64, dtype=np.float32) / 64
    assert_array_equal(open_image(gdal(pixels, nbits=16, compress="deflate", predictor=3)).read(), pixels)


@pytest.mark.parametrize("compress", ["none", "lzw"])
def test_a_fourth_band_does_not_dim_the_colours(gdal, compress):
    pixels = np.full((8, 8, 4), (200, 100, 50, 64), np.uint8)
    assert_array_equal(read_image(gdal(pixels, compress=compress)), pixels[..., :3])


def test_grey_with_alpha_keeps_its_depth(gdal):
    grey = noise(9, 13, 1)
    assert_array_equal(open_image(gdal(np.dstack([grey, grey * 0 + 65535]), alpha="yes")).read(), grey)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_min_is_white(tmp_path, dtype):
    pixels = noise(9, 13, top=255, dtype=dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="miniswhite")
    assert_array_equal(open_image(tmp_path / "a.tif").read()[..., 0], np.iinfo(dtype).max - pixels)


@pytest.mark.parametrize("mode", ["P", "CMYK"])
def test_other_ways_to_say_colours(tmp_path, mode):
    image = Image.fromarray(noise(9, 13, 3, top=256, dtype=np.uint8)).convert(mode)
    image.save(tmp_path / "a.tif", compression="tiff_lzw")
    assert_array_equal(read_image(tmp_path / "a.tif"), image.convert("RGB"))


@pytest.mark.parametrize("options", [dict(imagej=True), dict(ome=True), dict(ome=True, compression="zlib"), {}])
def test_channels_are_bands_and_the_rest_are_planes(tmp_path, options):
    stack = noise(2, 3, 5, 20, 30)
    tifffile.imwrite(tmp_path / "flat.tif", stack[0, 0], metadata={"axes": "CYX"}, **options)
    tifffile.imwrite(tmp_path / "stack.tif", stack, metadata={"axes": "TZCYX"}, **options)
    assert_array_equal(open_image(tmp_path / "flat.tif").read(), stack[0, 0].transpose(1, 2, 0))
    raster = check_image(tmp_path / "stack.tif")
    assert raster.planes == [{"t": t, "z": z} for t in range(2) for z in range(3)]
    assert_array_equal(raster.plane(4).read(), stack[1, 1].transpose(1, 2, 0))
    assert_array_equal(raster.projection("max").read(), stack.max((0, 1)).transpose(1, 2, 0))
    np.testing.assert_allclose(raster.projection("mean").read(), stack.mean((0, 1)).transpose(1, 2, 0), rtol=1e-6)
    with pytest.raises(UserError, match=r"stack\.tif: a stack of 6 planes \(t, z\), so labels on it are ambiguous"):
        measure_bands([tmp_path / "stack.tif"])
    with pytest.raises(UserError, match="not 'median'"):
        raster.projection("median")


def test_a_large_imagej_stack_lists_only_its_first_page(tmp_path):
    stack = noise(4, 20, 30)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, truncate=True, byteorder=">", metadata={"axes": "ZYX"})
    assert_array_equal(open_image(tmp_path / "a.tif").plane(3).read()[..., 0], stack[3])


@pytest.mark.parametrize("bands", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_array_saved_with_no_word_on_its_axes(tmp_path, bands, dtype):
    pixels = noise(20, 30, bands, top=255, dtype=dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    assert_array_equal(open_image(tmp_path / "a.tif").read((3, 4, 30, 19)), pixels[4:19, 3:])


def test_a_slide_is_its_largest_level(tmp_path):
    pixels = noise(256, 320, 3, top=256, dtype=np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        for step, tile, text in [(1, (64, 64), ""), (8, None, ""), (4, (64, 64), ""), (5, None, "label")]:
            description = f"Aperio Image Library\n{text}|MPP = 0.25"
            file.write(pixels[::step, ::step], tile=tile, compression="zlib", description=description, metadata=None)
    raster = check_image(tmp_path / "a.svs")
    assert raster.is_windowed and raster.planes == [{}] and raster.pixel_size == pytest.approx(0.25e-6)
    assert_array_equal(raster.read(), pixels)


def test_a_microscope_states_its_pixel_size(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(9, 9), ome=True, metadata={"PhysicalSizeX": 0.5})
    tifffile.imwrite(tmp_path / "b.tif", noise(9, 9), imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    tifffile.imwrite(tmp_path / "c.tif", noise(9, 9), resolution=(72, 72))
    sizes = [open_image(tmp_path / f"{name}.tif").pixel_size for name in "abc"]
    assert sizes == [pytest.approx(0.5e-6), pytest.approx(0.25e-6), None]


@pytest.mark.parametrize("kind", ["tiled", "strips", "cog", "pages", "imagej", "ome"])
def test_a_file_cut_anywhere_is_refused_or_still_whole(tmp_path, gdal, kind):
    stack, path = noise(3, 40, 48), tmp_path / "a.tif"
    if kind == "pages":
        first, *others = map(Image.fromarray, stack)
        first.save(path, save_all=True, append_images=others, compression="tiff_lzw")
    elif kind in ("imagej", "ome"):
        tifffile.imwrite(path, stack, metadata={"axes": "ZYX"}, **{kind: True})
    else:
        stack = stack[:1]
        options = dict(tiled=TILED, strips=dict(compress="lzw"), cog=dict(driver="COG", blocksize=16))[kind]
        gdal(stack[0, ..., None], **options)
    data, refused = path.read_bytes(), 0
    for length in range(9, len(data), len(data) // 60):
        path.write_bytes(data[:length])
        try:
            raster = check_image(path)
        except UserError as error:
            refused += str(error).startswith(str(path))
            continue
        assert_array_equal([raster.plane(index).read()[..., 0] for index in range(len(raster.planes))], stack)
    assert refused > 50


@pytest.mark.parametrize("name", ["cogeo", "rotated", "sample_geotiff", "sample_geotiff_custom_proj"])
def test_real_geotiffs_agree_with_gdal(name):
    if not (path := SHARED / "geotiff" / f"{name}.tif").exists():
        pytest.skip("needs the shared data")
    with rasterio.open(path) as file:
        difference = np.abs(open_image(path).read().astype(int) - file.read().transpose(1, 2, 0))
    assert difference.mean() <= (0.5 if name == "cogeo" else 0)  # that one is a JPEG
