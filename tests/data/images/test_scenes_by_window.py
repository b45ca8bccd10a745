"""Scenes are read by window, from any thread or process, and know their place on the map."""

import multiprocessing
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.warp import transform

from r2mm.data.images import LONLAT, View, check_image, measure_bands, open_image, plain, shrinking, write_image
from r2mm.errors import UserError
from r2mm.structures.bands import Bands

PIXELS = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
WINDOWS = [(x, y, x + 70, y + 50) for x in range(0, 230, 37) for y in range(0, 150, 29)]


def assert_windows(view, each=map):
    for (left, top, right, bottom), pixels in zip(WINDOWS, each(view.read, WINDOWS), strict=True):
        assert_array_equal(pixels, PIXELS[top:bottom, left:right])


@pytest.mark.parametrize(
    "options", [{}, dict(compress="lzw"), dict(compress="zstd", tiled=True, blockxsize=64), dict(driver="PNG")]
)
def test_threads_forks_and_pickles(gdal, options):
    view = View(open_image(gdal(PIXELS, **options)), Bands())
    with ThreadPoolExecutor(4) as pool:
        assert_windows(view, pool.map)
    child = multiprocessing.get_context("fork").Process(target=assert_windows, args=(view,))
    child.start()
    assert_windows(view)
    child.join(60)
    assert child.exitcode == 0
    assert len(pickle.dumps(view)) < 2000
    assert_windows(pickle.loads(pickle.dumps(view)))


def test_threads_decode_different_images_at_once(tmp_path, monkeypatch):
    write_image(tmp_path / "a.jpg", PIXELS)
    both = threading.Barrier(2, timeout=20)
    monkeypatch.setattr(plain, "decode_jpeg", lambda *_: (both.wait(), PIXELS)[1])
    with ThreadPoolExecutor(2) as pool:
        for pixels in pool.map(View.read, [View(open_image(tmp_path / "a.jpg"), Bands()) for _ in range(2)]):
            assert_array_equal(pixels, PIXELS)


def test_a_file_that_is_saved_again_is_read_again(gdal):
    for pixels in (PIXELS, PIXELS // 2):
        assert_array_equal(open_image(gdal(pixels, compress="lzw")).read((1, 1, 9, 9)), pixels[1:9, 1:9])


@pytest.mark.parametrize("piece", [(1024, 1024), (16, 40_000)], ids=["tiles", "strips"])
def test_a_scene_larger_than_memory(tmp_path, piece):
    side, path = 40_000, tmp_path / "scene.tif"
    coded = imagecodecs.zstd_encode(np.broadcast_to(np.arange(piece[1], dtype=np.uint16) % 1024, piece).copy())
    layout = dict(rowsperstrip=piece[0]) if piece[1] == side else dict(tile=piece)
    pieces = iter([coded] * (-(-side // piece[0]) * -(-side // piece[1])))
    tifffile.imwrite(path, pieces, shape=(side, side), dtype=np.uint16, compression="zstd", **layout)
    tracemalloc.start()
    try:
        raster = check_image(path)
        assert measure_bands([path]).count == 1
        view = View(raster, Bands(1, 3, intensity=((0, 1020),)))
        for top in range(0, side, 4000):
            pixels = view.read((38_912, top, 39_168, top + 256))
            assert_array_equal(pixels[-1, :, 0], np.arange(256) / 4)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
    with pytest.raises(UserError, match="over the limit"):
        raster.read()


@pytest.mark.parametrize("block", [5000, 1 << 23])
def test_an_overview_is_the_mean_of_each_area(gdal, monkeypatch, block):
    monkeypatch.setattr(shrinking, "BLOCK_VALUES", block)
    monkeypatch.setattr("r2mm.data.images.raster.BLOCK_VALUES", block)
    view = View(open_image(gdal(PIXELS, tiled=True, blockxsize=32, blockysize=32)), Bands())
    assert_allclose(view.overview(70).astype(int), cv2.resize(PIXELS, (70, 47), interpolation=cv2.INTER_AREA), atol=1)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("driver", ["GTiff", "PNG"])
@pytest.mark.parametrize(
    ("crs", "origin", "step", "metres"),
    [
        ("EPSG:32616", (500_000, 4_000_000), 0.5, 0.5),
        ("EPSG:2263", (1_000_000, 200_000), 1, 0.3048),
        ("EPSG:3857", (0, 8_399_738), 2, 1),
        ("EPSG:4326", (30, 0), 1e-5, 1.11),
        ("+proj=aea +lat_1=30 +lat_2=45 +lon_0=-96 +datum=WGS84", (0, 4_000_000), 30, 30),
    ],
)
def test_map_coordinates(gdal, driver, crs, origin, step, metres):
    matrix = rasterio.Affine.translation(*origin) * rasterio.Affine.rotation(20) * rasterio.Affine.scale(step, -step)
    raster = open_image(gdal(PIXELS, f"a.{driver[-4:].lower()}", driver=driver, crs=crs, transform=matrix))
    points = np.array([[0, 0], [300, 0], [12.5, 200]])
    expected = np.transpose(transform(crs, "EPSG:4326", *(matrix * tuple(points.T))))
    assert_allclose(raster.georeference.to_lonlat(points), expected, atol=1e-7, rtol=0)
    assert_allclose(raster.georeference.to_pixels(expected, LONLAT), points, atol=0.01)
    assert raster.pixel_size == pytest.approx(metres, rel=0.005)


def test_an_ordinary_tiff_is_on_no_map(gdal):
    raster = open_image(gdal(PIXELS))
    assert raster.georeference is None and raster.pixel_size is None
