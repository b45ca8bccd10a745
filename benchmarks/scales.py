"""Counts on mosaics, enlargements and crops, with no flags, against those that the same images give one by one.

Run: python -m benchmarks.scales sbdet_n_exact_bccd DATA
"""

import argparse
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from r2mm import Detector
from r2mm.data.images import read_image
from r2mm.data.read import read_dataset
from r2mm.inference.detections import Detections
from r2mm.inference.scale import UNSURE
from r2mm.machine import keep_freed_memory

Case = tuple[str, np.ndarray, int]  # its kind, an image, and the count to expect
Counted = list[tuple[np.ndarray, Detections]]


def mosaic(images: list[np.ndarray], columns: int) -> np.ndarray:
    return np.vstack([np.hstack(images[first : first + columns]) for first in range(0, len(images), columns)])


def zoomed(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.resize(
        image, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC if factor > 1 else cv2.INTER_AREA
    )


def cases(counted: Counted, most: int) -> Iterator[Case]:
    """Each kind takes up to ``most`` images, or one mosaic's worth."""

    def groups(size: int) -> Iterator[tuple[list[np.ndarray], int]]:
        pool = itertools.cycle(counted)
        for _ in range(max(most // size, 1)):
            images, found = zip(*itertools.islice(pool, size), strict=True)
            yield list(images), sum(map(len, found))

    for rows, columns in [*((side, side) for side in range(2, 9)), (1, 2), (2, 7)]:
        yield from ((f"mosaic {rows}×{columns}", mosaic(some, columns), n) for some, n in groups(rows * columns))
    for factor in (2, 3, 4, 0.5):
        yield from ((f"resized {factor} times", zoomed(image, factor), n) for (image,), n in groups(1))
    for factor in (0.5, 1.4, 2):
        yield from ((f"mosaic 3×3, resized {factor} times", zoomed(mosaic(s, 3), factor), n) for s, n in groups(9))
    yield from (("training's size, at half the magnification", zoomed(mosaic(s, 2), 0.5), n) for s, n in groups(4))
    for (first, second), count in itertools.islice(groups(2), max(most // 6, 1)):
        cells = [np.full_like(first, np.median(first, (0, 1)))] * 36
        cells[3], cells[20] = first, second
        yield "2 images in an empty 6×6 field", mosaic(cells, 6), count
    for factor, kind in ((1, "a quarter of an image"), (2, "training's size, at twice the magnification")):
        for image, found in counted[:most]:
            quarter = image[: image.shape[0] // 2, : image.shape[1] // 2]
            # A cut object may count either way, so the same crop at the true scale gives the count to expect.
            yield f"{kind}@{found.scale / factor}", zoomed(quarter, factor), 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--most", type=int, default=16, help="images for each row; a larger mosaic takes more")
    parser.add_argument("--only", nargs="+", default=[""], help="rows that hold one of these texts")
    parser.add_argument("--forget-sizes", action="store_true", help="as in a file of format version 1")
    args = parser.parse_args()
    keep_freed_memory()
    detector, samples = Detector(args.model), read_dataset(args.data).split(args.split)
    # A mosaic needs images of one size, so the larger half of them is cut to it.
    width, height = np.median([(sample.width, sample.height) for sample in samples], 0).astype(int)
    paths = [sample.path for sample in samples if sample.width >= width and sample.height >= height]
    chosen = np.random.default_rng(0).permutation(len(paths))[: max(args.most, 64)]
    images = [read_image(paths[index])[:height, :width] for index in chosen]
    counted = list(zip(images, detector(images), strict=True))
    if args.forget_sizes:
        detector.card = replace(detector.card, input=replace(detector.card.input, image_sides=None, object_sizes=None))

    print(
        "| input | images | one by one | found | difference | worst image | scales | unsure | CPU s each |\n"
        + "| --- " * 9
        + "|"
    )
    own = (("as trained", image, len(found)) for image, found in counted[: args.most])
    for kind, group in itertools.groupby(itertools.chain(own, cases(counted, args.most)), lambda case: case[0]):
        name, _, scale = kind.partition("@")
        if not any(text in name for text in args.only):
            continue
        rows, scales, unsure, seconds = [], Counter[str](), 0, 0.0
        for _, image, expected in group:
            if scale:
                expected = len(Detector((detector.card, detector.run), scale=float(scale))(image)[0])
            start = time.process_time()
            (found,) = detector(image)
            seconds += time.process_time() - start
            rows.append((expected, len(found)))
            scales[f"{found.scale:.3g}"] += 1
            unsure += UNSURE in found.scale_reason
        (expected, count), worst = np.sum(rows, 0), max(rows, key=lambda row: abs(row[1] - row[0]) / max(row[0], 1))
        chosen = ", ".join(f"{scale} ({times})" for scale, times in scales.most_common())
        cells = (name, len(rows), expected, count, f"{count / max(expected, 1) - 1:+.1%}", "{1} for {0}".format(*worst))
        print("|", *(f"{cell} |" for cell in (*cells, chosen, unsure, f"{seconds / len(rows):.2f}")), flush=True)


if __name__ == "__main__":
    main()
