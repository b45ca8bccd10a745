"""An exact model's corners turn with the image, to 0.05 px, through resizing, tiles and NMS."""

from dataclasses import replace

import numpy as np
import pytest
from networks import assert_same_objects, texture, write_model

import r2mm
from r2mm.structures.affine import turning_image
from r2mm.structures.inputs import ModelInput

INPUTS = {"whole": dict(size=96), "crops": dict(size=64, scale=0.7, tile=128, overlap=40)}


@pytest.fixture(scope="module", params=["upright", "oriented"])
def detector(request, tmp_path_factory):
    return r2mm.Detector(write_model(tmp_path_factory.mktemp("exact") / "model.pth", request.param), "cpu")


@pytest.mark.parametrize("trained_on", INPUTS)
@pytest.mark.parametrize(("width", "height"), [(23, 17), (96, 64), (131, 97), (130, 45), (333, 250), (401, 91)])
def test_corners_turn_with_the_image(detector, trained_on, width, height):
    described = ModelInput(**INPUTS[trained_on], image_sides=(1, 100, 500))
    detector = r2mm.Detector((replace(detector.card, input=described), detector.run), min_score=0.15)
    image = texture(width, height, seed=width)
    upright, *others = detector([np.rot90(image, quarters) for quarters in range(4)])
    for quarters, found in enumerate(others, 1):
        assert_same_objects(found, upright.moved(turning_image(90 * quarters, width, height)[0]))
        np.testing.assert_allclose(found.scores, upright.scores, atol=1e-4)


def test_the_network_chooses_the_same_scale_for_a_turned_image(detector):
    described = ModelInput(**INPUTS["crops"], image_sides=(50,) * 3)
    detector, image = r2mm.Detector((replace(detector.card, input=described), detector.run)), texture(131, 97)
    upright, turned = detector([image, np.rot90(image)])
    assert upright.scale_reason and (turned.scale, turned.scale_reason) == (upright.scale, upright.scale_reason)


def test_what_detections_offer(detector):
    image = texture(160, 120)
    (found,) = detector(image)
    assert len(found) > 3 and found.names == [("a", "b")[label] for label in found.labels]
    assert found.corners.shape == (len(found), 4, 2)
    np.testing.assert_allclose(found.boxes, np.hstack([found.corners.min(1), found.corners.max(1)]), atol=1e-3)
    if detector.card.box_type == "upright":
        assert found.oriented is None
    else:
        x, y, long, short, angle = found.oriented.T
        np.testing.assert_allclose(found.corners.mean(1), np.column_stack([x, y]), atol=1e-3)
        along = ((found.corners[..., 0].T - x) + 1j * (found.corners[..., 1].T - y)) * np.exp(-1j * angle)
        np.testing.assert_allclose([np.ptp(along.real, axis=0), np.ptp(along.imag, axis=0)], [long, short], atol=1e-2)
    best = found[found.scores == found.scores.max()]
    drawn, (x, y) = np.asarray(best.plot(image)), best.corners[0].round().astype(int).clip(0, (159, 119)).T
    assert drawn.shape == image.shape and (drawn[y, x] != image[y, x]).any()
    assert np.array_equal(np.asarray(found[:0].plot(image)), image) and np.array_equal(image, texture(160, 120))
