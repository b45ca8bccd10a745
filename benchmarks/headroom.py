"""How much of a data set's missing AP is the models' own: ``python -m benchmarks.headroom DIR MODEL MODEL``.

What two models disagree on, a better model could remove. What both see and the labels do not, it could not.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import batched_nms, box_iou

from r2mm import Detections, Detector
from r2mm.data.read import read_dataset
from r2mm.data.samples import Sample
from r2mm.evaluation.scoring import coco_scores
from r2mm.inference.selection import Ranking
from r2mm.structures.affine import scaling
from r2mm.structures.boxes import UprightBoxes
from r2mm.text import table


def views(detector: Detector, sample: Sample) -> list[Detections]:
    """Detections in the image, its mirror images and its half turn, all in the upright image's coordinates."""
    image, size = detector.read(sample.path), np.array([sample.width, sample.height])
    signs = np.array([(1, 1), (-1, -1), (-1, 1), (1, -1)])
    found = detector.select([image[::y, ::x] for x, y in signs], [Ranking(0.001, 0.7, 300)])
    return [one.moved(scaling(sign, size * (sign < 0))) for (one,), sign in zip(found, signs, strict=True)]


def vote(opinions: list[Detections]) -> Detections:
    """Average the boxes and scores that several passes give for each object."""
    parts = [[torch.from_numpy(array) for array in (one.boxes, one.scores, one.labels)] for one in opinions]
    boxes, scores, labels = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
    leaders = batched_nms(boxes, scores, labels, 0.6)
    weights = (box_iou(boxes[leaders], boxes) > 0.6) * (labels[leaders, None] == labels) * scores
    best_of_each = [part.amax(1) for part in weights.split([len(one.boxes) for one in opinions], 1) if part.numel()]
    mean_boxes = weights @ boxes / weights.sum(1, keepdim=True)
    return Detections(UprightBoxes(mean_boxes), labels[leaders].numpy(), (sum(best_of_each) / len(opinions)).numpy())


def as_labels(sample: Sample, found: Detections) -> Sample:
    confident = found[found.scores > 0.4]
    return Sample.of(sample.path, sample.width, sample.height, confident.boxes, confident.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs=2, help="two checkpoints, trained apart on this data")
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    detectors = [Detector(model) for model in args.models]
    classes = detectors[0].classes
    samples = read_dataset(args.data).with_classes(classes).split(args.split)
    first, second = ([views(detector, sample) for sample in samples] for detector in detectors)
    upright = [[found[0] for found in model] for model in (first, second)]
    comparisons = {
        f"{args.models[0]} against the labels": (samples, upright[0]),
        f"{args.models[1]} against the labels": (samples, upright[1]),
        "the second against the first's boxes": (list(map(as_labels, samples, upright[0])), upright[1]),
        "a vote of both, in four views each, against the labels": (
            samples,
            list(map(vote, map(list.__add__, first, second))),
        ),
    }
    scores = {name: coco_scores(truth, found, classes) for name, (truth, found) in comparisons.items()}
    rows = [[name, *(f"{one[key]:.3f}" for key in ("AP", "AP50", "AP75"))] for name, one in scores.items()]
    print(table([[args.split, "AP", "AP50", "AP75"], *rows]))

    draws = np.random.default_rng(0).integers(len(samples), size=(200, len(samples)))
    resampled = [
        [coco_scores([samples[i] for i in draw], [found[i] for i in draw], classes)["AP"] for draw in draws]
        for found in upright
    ]
    alone, paired = np.std(resampled[0]), np.subtract(*resampled).std()
    print(f"\nstandard error over images: {alone:.3f} of the first's AP, {paired:.3f} of the difference")


if __name__ == "__main__":
    main()
