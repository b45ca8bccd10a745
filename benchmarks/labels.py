"""How the time to read labels grows with the number of images.

    python benchmarks/labels.py                       # 10,000 and 100,000 images, in every format
    python benchmarks/labels.py --formats coco voc yolo --against OTHER_CHECKOUT

Each figure is the CPU time of `read_dataset(DIR).for_training()` in a fresh process, with the files cached.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

BOXES = [(4 + 9 * number, 8, 12 + 9 * number, 40) for number in range(5)]
SIDE = 64
Files = Iterator[tuple[str, str]]

MEASURE = """
import sys, time
from r2mm.data.read import read_dataset
start = time.process_time()
data = read_dataset(sys.argv[1]).for_training()
print(time.process_time() - start, sum(len(sample.labels) for split in data.splits.values() for sample in split))
"""


def ring(left: int, top: int, right: int, bottom: int) -> list[list[int]]:
    """A little turned."""
    return [[left, top], [right, top + 1], [right - 4, bottom + 1], [left - 4, bottom]]


def coco(names: list[str]) -> Files:
    images = [{"id": n, "file_name": f"{name}.jpg", "width": SIDE, "height": SIDE} for n, name in enumerate(names)]
    boxes = [[left, top, right - left, bottom - top] for left, top, right, bottom in BOXES]
    annotations = [{"image_id": n, "category_id": 1, "bbox": box} for n in range(len(names)) for box in boxes]
    yield "all.json", json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]})


def voc(names: list[str]) -> Files:
    box = "<object><name>a</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    body = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>" + "".join(box.format(*b) for b in BOXES)
    for name in names:
        yield f"annotations/{name}.xml", f"<annotation><filename>{name}.jpg</filename>{body}</annotation>"


def yolo(names: list[str]) -> Files:
    text = "".join(f"0 {(left + right) / 2 / SIDE} 0.375 0.125 0.5\n" for left, _, right, _ in BOXES)
    return ((f"labels/{name}.txt", text) for name in names)


def dota(names: list[str]) -> Files:
    text = "".join(" ".join(f"{x} {y}" for x, y in ring(*box)) + " a 0\n" for box in BOXES)
    return ((f"labelTxt/{name}.txt", text) for name in names)


def cvat(names: list[str]) -> Files:
    boxes = "".join('<box label="a" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in BOXES)
    yield (
        "all.xml",
        "<annotations>" + "".join(f'<image name="{n}.jpg">{boxes}</image>' for n in names) + "</annotations>",
    )


def labelme(names: list[str]) -> Files:
    shapes = [{"label": "a", "shape_type": "rectangle", "points": [box[:2], box[2:]]} for box in BOXES]
    return ((f"images/{name}.json", json.dumps({"shapes": shapes, "imagePath": f"{name}.jpg"})) for name in names)


def labelstudio(names: list[str]) -> Files:
    result = [{"value": {"x": box[0], "y": 9, "width": 9, "height": 50, "rectanglelabels": ["a"]}} for box in BOXES]
    yield "all.json", json.dumps([{"data": {"image": f"{n}.jpg"}, "annotations": [{"result": result}]} for n in names])


def csv(names: list[str]) -> Files:
    rows = ("{}.jpg,{},{},{},{},a\n".format(name, *box) for name in names for box in BOXES)
    yield "all.csv", "image_path,xmin,ymin,xmax,ymax,label\n" + "".join(rows)


def geojson(names: list[str]) -> Files:
    geometries = [{"type": "Polygon", "coordinates": [ring(*box)]} for box in BOXES]
    features = [{"type": "Feature", "geometry": geometry, "properties": {"class": "a"}} for geometry in geometries]
    return ((f"images/{name}.geojson", json.dumps(features)) for name in names)


FORMATS: dict[str, Callable[[list[str]], Files]] = {
    write.__name__: write for write in (coco, voc, yolo, dota, cvat, labelme, labelstudio, csv, geojson)
}


def write_images(root: Path, names: list[str]) -> None:
    """No two alike, and of as many sizes as photos have: each gets its own JPEG comment."""
    Image.new("RGB", (SIDE, SIDE)).save(buffer := io.BytesIO(), "JPEG")
    (root / "images").mkdir()
    for number, name in enumerate(names):
        comment = name.encode() + b" " * (number % 3000)
        segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2, "big") + comment
        (root / f"images/{name}.jpg").write_bytes(buffer.getvalue()[:2] + segment + buffer.getvalue()[2:])


def measure(checkout: Path, root: Path, count: int) -> str:
    output = subprocess.check_output([sys.executable, "-c", MEASURE, root], cwd=checkout, text=True)
    seconds, boxes = output.split()
    assert int(boxes) == count * len(BOXES), f"{checkout} read {boxes} boxes"
    return f"{float(seconds):.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--against", type=Path, help="another checkout, timed on COCO, VOC and YOLO")
    args = parser.parse_args()
    for count in args.images:
        with tempfile.TemporaryDirectory() as directory:
            root, names = Path(directory), [f"{number:06}" for number in range(count)]
            write_images(root, names)
            for layout in args.formats:
                paths = []
                for name, text in FORMATS[layout](names):
                    (path := root / name).parent.mkdir(exist_ok=True)
                    path.write_text(text)
                    paths.append(path)
                line = f"{layout}, {count:,} images: {measure(Path(__file__).parents[1], root, count)}"
                if args.against and layout in ("coco", "voc", "yolo"):
                    line += f" against {measure(args.against, root, count)}"
                print(line, flush=True)
                for path in paths:
                    path.unlink()


if __name__ == "__main__":
    main()
