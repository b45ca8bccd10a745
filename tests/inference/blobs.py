"""A predictor with no network, whose right answers a test can paint."""

from types import SimpleNamespace

import cv2
import numpy as np

from r2mm.data.images import View, open_image
from r2mm.errors import UserError
from r2mm.inference.detections import Detections
from r2mm.structures.bands import Bands
from r2mm.structures.boxes import BOX_TYPES


def bars(count=3, size=(160, 120)):
    """An image of up to four white bars, each at another angle."""
    image = np.zeros((*size[::-1], 3), np.uint8)
    for index in range(count):
        center = (size[0] * (0.27 + index % 2 / 2), size[1] * (0.25 + index // 2 / 2))
        corners = cv2.boxPoints((center, (size[1] / 3, size[1] / 9), (0, 25, 90, 140)[index]))
        cv2.fillConvexPoly(image, corners.round().astype(int), (255, 255, 255))
    return image


class BlobFinder:
    """Each bright patch is an object, and the classes take turns. Like a real predictor, it reads ahead."""

    batch_size, progress, reason = 2, None, ""

    def __init__(self, box_type="upright", classes=("ship", "car")):
        self.classes, self.card = classes, SimpleNamespace(task="detect", box_type=box_type)

    def view(self, source):
        return View(open_image(source), Bands())

    def find(self, source):
        try:
            pixels = self.view(source).read()
        except UserError as error:
            return error
        count, patches = cv2.connectedComponents((pixels[..., 0] > 150).astype(np.uint8))
        centers = [np.argwhere(patches == number)[:, None, ::-1] for number in range(1, count)]
        outlines = [np.reshape(points + np.array([(0, 0), (1, 0), (1, 1), (0, 1)]), (-1, 2)) for points in centers]
        shapes, order = BOX_TYPES[self.card.box_type].around(outlines), np.arange(count - 1)
        found = Detections(shapes, order % len(self.classes), np.float32(0.9) ** (order + 1), self.classes)
        found.scale_reason = self.reason.format(*pixels.shape)
        return found

    def stream(self, sources):
        waiting = []
        for source in sources:
            waiting.append(self.find(source))
            if len(waiting) > self.batch_size:
                yield waiting.pop(0)
        yield from waiting
