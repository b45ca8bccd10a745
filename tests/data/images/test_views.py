"""What a model sees of an image: which bands, and at what scale."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from r2mm.data.images import View, measure_bands, open_image, picture
from r2mm.errors import UserError
from r2mm.structures.bands import Bands, parse_bands

DEEP = np.random.default_rng(0).integers(1600, 4096, (100, 120, 5)).astype(np.uint16)
RGB = (DEEP[..., :3] >> 4).astype(np.uint8)
TWELVE_BITS = Bands(intensity=((1600.0, 4095.0),) * 3)


def seen(source, bands):
    return View(open_image(source), bands).read()


def test_deep_values_are_not_cut_to_8_bits():
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    pixels = seen(ramp, Bands(1, 3, intensity=((0, 65535),)))
    assert pixels.dtype == np.float32 and pixels.shape == (256, 256, 3) and len(np.unique(pixels)) == 65536


def test_each_band_has_its_own_range():
    pixels = DEEP * np.array([1, 0.001, 10, 1, 1], np.float32)
    bands = measure_bands([pixels])
    assert (bands.count, bands.channels) == (5, 5)
    assert_allclose(seen(pixels, bands), (DEEP - 1600) * (255 / 2495), atol=0.5)


def test_chosen_bands_are_taken_in_order(gdal):
    bands = measure_bands([gdal(DEEP)], (5, 1))
    assert (bands.count, bands.chosen) == (2, (5, 1))
    assert_allclose(seen(DEEP, bands), (DEEP[..., [4, 0]] - 1600) * (255 / 2495), atol=0.5)
    with pytest.raises(UserError, match=r"a\.tif has 5 bands, counted from 1, so it has no band 6"):
        measure_bands([gdal(DEEP)], (6,))


def test_near_infrared_that_gdal_calls_alpha_is_a_band(gdal):
    pixels = (DEEP[..., :4] >> 4).astype(np.uint8)
    pixels[:2, :, 3] = 0
    path = gdal(pixels)
    assert_array_equal(seen(path, measure_bands([path])), pixels)
    pixels[..., 3] = 255
    assert measure_bands([gdal(pixels)]).count == 3
    with pytest.raises(UserError, match="3 bands and alpha, but the model was trained on 4"):
        seen(pixels, Bands(4, 4))


def test_a_sparse_fourth_channel_is_no_mask(gdal):
    pixels = (DEEP[..., :4] >> 4).astype(np.uint8)
    pixels[5:, :, 3] = 0
    path = gdal(pixels)
    assert_array_equal(seen(path, measure_bands([path])), pixels)
    pixels[:5, :, 3] = 255
    view = View(open_image(gdal(pixels)), measure_bands([path], (1, 2, 3, 4)))
    assert_array_equal(pickle.loads(pickle.dumps(view)).read(), pixels)


def test_other_bands_than_the_models_are_refused_unless_the_meaning_is_plain(gdal):
    assert_array_equal(seen(RGB[..., 0], Bands()), RGB[..., [0, 0, 0]])
    assert_array_equal(seen(RGB[..., [0, 0, 0]], Bands(1, 3)), RGB[..., [0, 0, 0]])
    with pytest.raises(UserError, match="has 5 bands, but the model was trained on 3 bands; choose 3 with --bands"):
        seen(DEEP, Bands())
    with pytest.raises(UserError, match=r"has 3 bands, but the model was trained on 5 bands$"):
        seen(RGB, Bands(5, 5))
    with pytest.raises(UserError, match=r"a\.tif has 5 bands, but .*b\.tif has 2"):
        measure_bands([gdal(DEEP), gdal(DEEP[..., :2], "b.tif")])
    with pytest.raises(UserError, match="20 bands, and a model takes up to 16"):
        measure_bands([gdal(DEEP.repeat(4, 2))])


@pytest.mark.parametrize("bands", [0, slice(3)], ids=["grey", "colour"])
def test_one_range_for_three_channels_as_the_first_release_recorded_it(bands):
    expected = ((np.atleast_3d(DEEP[..., bands]).clip(2000, 3000) - 2000) * 0.255).round()
    assert_allclose(seen(DEEP[..., bands], Bands(intensity=((2000, 3000),) * 3)), expected * np.ones(3), atol=0.501)


@pytest.mark.parametrize("place", [np.s_[5, 7], np.s_[::40, ::50], np.s_[:, 7], np.s_[5], np.s_[4:6, 4:6]])
@pytest.mark.parametrize(("clean", "hot"), [(DEEP[..., :3], 65535), (DEEP[..., 0], 40000), (RGB / 255, 1e6)])
def test_hot_pixels_leave_the_rest_as_it_was(clean, hot, place):
    spoilt = clean.copy()
    spoilt[place] = hot
    assert_array_equal(seen(spoilt, Bands())[10:30, 10:40], seen(clean, Bands())[10:30, 10:40])


@pytest.mark.parametrize(
    ("pixels", "found"),
    [
        (DEEP[..., :3] / 4095, r"0\.39\d* to 1"),
        (torch.from_numpy(DEEP[..., :3] / 4095).permute(2, 0, 1), r"0\.39\d* to 1"),
        (RGB.astype(np.float32), "100 to 255"),
        (DEEP[..., :3] << 4, "25600 to 65520"),
    ],
)
def test_values_in_other_units_are_refused_with_both_ranges(pixels, found):
    with pytest.raises(UserError, match=f"values from {found}, but the model was trained on values from 1600 to 4095"):
        seen(pixels, TWELVE_BITS)


def test_a_dark_field_in_more_bits_is_refused():
    field = np.full((64, 64), 400, np.uint16)
    field[20:30, 20:30] = 4000
    with pytest.raises(UserError, match="values from 6400 to 64000"):
        seen(field << 4, TWELVE_BITS)


def test_dim_bright_and_blank_images_are_not_refused():
    images = (DEEP[..., 0] // 2, DEEP[..., 0] + 2000, np.zeros((9, 9)))
    assert [np.ptp(seen(pixels, TWELVE_BITS)) > 40 for pixels in images] == [True, True, False]


@pytest.mark.parametrize("pixels", [DEEP[..., 0] // 20, DEEP[..., 0] + 2600, DEEP[..., 0] * 5 // 2])
def test_an_image_that_would_be_seen_as_black_or_white_is_refused(pixels):
    with pytest.raises(UserError, match="trained on values from 1600 to 4095"):
        seen(pixels, TWELVE_BITS)


def test_a_training_set_in_mixed_units_is_refused(gdal):
    paths = [gdal(DEEP), gdal(DEEP / 4095, "b.tif")]
    with pytest.raises(UserError, match=r"b\.tif has values from 0\.39"):
        measure_bands(paths)


@pytest.mark.parametrize(
    "convert",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.permute(2, 0, 1),
        lambda tensor: tensor.permute(2, 0, 1)[None].long(),
        lambda tensor: (tensor.permute(2, 0, 1) / 255).requires_grad_(),
        lambda tensor: (tensor / 255).bfloat16(),
    ],
)
def test_tensors(convert):
    assert_allclose(seen(convert(torch.from_numpy(RGB)), Bands()).astype(float), RGB, atol=0.6)


def test_a_standardised_image_is_not_black():
    assert_allclose(seen((RGB - 140.0) / 30, Bands()), (RGB - 100.0) * (255 / 155), atol=0.01)


@pytest.mark.parametrize("bands", [1, 2, 3, 5, 16])
def test_a_picture_shows_every_band(bands):
    shown = picture(np.eye(bands, dtype=np.float32)[None] * 255)
    assert shown.dtype == np.uint8 and shown.shape == (1, bands, 3)
    assert (shown.max(2) == 255).all() and len(np.unique(shown[0], axis=0)) == bands


@pytest.mark.parametrize("given", ["3,2,1", " 3, 2 ,1 ", "3 2 1", (3, 2, 1), np.array([3, 2, 1])])
def test_band_numbers(given):
    assert parse_bands(given) == (3, 2, 1)


@pytest.mark.parametrize("given", ["", "rgb", "3,,1", "1.5", "-1", "0,1,2", [], [1.5], [True], range(1, 18)])
def test_bad_band_numbers(given):
    with pytest.raises(UserError, match="bands"):
        parse_bands(given)
