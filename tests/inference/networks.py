"""Detectors that need no training: a perfect one for painted objects, and real networks with random weights."""

import cv2
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import r2mm
from r2mm.checkpoints.card import ModelCard
from r2mm.inference.loading import build_network
from r2mm.models.detector import for_box_type
from r2mm.structures.bands import Bands
from r2mm.structures.boxes import BOX_TYPES
from r2mm.structures.inputs import ModelInput
from r2mm.structures.thresholds import Thresholds


def painted(width, height, boxes):
    image = np.zeros((height, width, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 255
    return image


def patch_finder(box_type="upright", score=lambda size: [0.9], classes=("patch",), size=128, **described):
    """Finds each white patch, so that any error is the predictor's. ``pixels`` lists what it was asked to run."""

    def find(image):
        count, patches, stats, _ = cv2.connectedComponentsWithStats((image[..., 0] > 200).astype(np.uint8))
        outlines = []
        for number, (x, y, w, h, _) in enumerate(stats[1:count], 1):
            points = np.argwhere(patches[y : y + h, x : x + w] == number)[:, None, ::-1] + (x, y)
            points = np.reshape(points + np.array([(0, 0), (1, 0), (1, 1), (0, 1)]), (-1, 2))
            outlines.append(cv2.convexHull(points.astype(np.float32))[:, 0])
        boxes = BOX_TYPES[box_type].around(outlines)
        scores = torch.tensor([score(size) for size in np.sqrt(boxes.areas)], dtype=torch.float32)
        return torch.from_numpy(boxes.values), scores.view(-1, len(classes))

    def run(pixels):
        detector.pixels.append(pixels[..., 0].size)
        return zip(*map(find, pixels), strict=True)

    card = ModelCard("detect", list(classes), {}, ModelInput(size, **described), box_type=box_type)
    detector = r2mm.Detector((card, run))
    detector.pixels = []
    return detector


def texture(width, height, bands=3, seed=0):
    """No two places are alike, so no two candidates tie."""
    rng = np.random.default_rng(seed)
    coarse = [cv2.resize(rng.uniform(0, 200, (height // 9 + 1, width // 9 + 1)), (width, height)) for _ in range(bands)]
    return (np.dstack(coarse) + rng.uniform(0, 55, (height, width, bands))).astype(np.uint8)


def write_model(path, box_type="upright", bands=3, exact=True, described=None, **parts):
    """SBDet-t with random weights, whose scores are spread out so that a few points of each image pass."""
    head = dict(type=for_box_type("SBDetExactHead" if exact else "SBDetHead", box_type), num_classes=2)
    head |= dict(box_slope=0.8) if box_type == "upright" else {}  # boxes of a few cells
    backbone = dict(type="R2Net", size="t", equivariance="strict", centered=True, in_channels=bands)
    model = dict(type="SBDet", backbone=backbone, neck=dict(type="SBDetNeck"), bbox_head=head) | parts
    described = ModelInput(**(described or dict(size=160)), bands=Bands(bands, bands))
    card = ModelCard("detect", ["a", "b"], model, described, exact, box_type, Thresholds((0.3, 0.3), 0.5))
    torch.manual_seed(0)
    network = build_network(card, path)
    images = torch.from_numpy(np.stack([texture(96, 96, bands, seed) for seed in range(4)])).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        network.train().maps(images)
        for level, logits in enumerate(network.eval().maps(images)[0]):
            last = network.bbox_head.class_towers[level][-1]
            gain = 1 / logits.std((0, 2, 3))
            last.bias.copy_((last.bias - logits.mean((0, 2, 3))) * gain - 2)
            last.weight *= gain[:, None, None, None]
        for parameter in network.parameters():  # a random network would magnify the rounding of a safetensors export
            parameter.copy_(parameter.half())
    torch.save({"r2mm": card.to_plain(), "state_dict": network.state_dict()}, path)
    return path


def assert_same_objects(found, expected, pixels=0.05):
    """Each has a partner of its own, of the same class, whichever of its corners comes first."""
    assert len(found) == len(expected) > 0
    distances = np.abs(found.corners[:, None, :, None] - expected.corners[:, None]).max(4).min(3).max(2)
    distances[found.labels[:, None] != expected.labels] = np.inf
    assert distances[linear_sum_assignment(distances > pixels)].max() <= pixels
