"""Folders of labels, made for a test."""

import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

BOX = [10, 10, 30, 40]
YOLO = "1 0.2 0.5 0.2 0.6\n"  # the same box, in an image of 100 × 50
NAMES = "names: [cat, dog]\n"


def voc(name="dog", box=BOX, filename="stale.jpg", size=(100, 50), more=""):
    corners = "".join(f"<{t}>{v}</{t}>" for t, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return (
        f"<annotation><filename>{filename}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object></annotation>"
    )


def coco(*files, categories=((1, "cat"), (2, "dog")), **box):
    dog = next(number for number, name in categories if name == "dog")
    entry = {"category_id": dog, "bbox": [10, 10, 20, 30], **box}
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f, "width": 100, "height": 50} for n, f in enumerate(files)],
            "annotations": [{"id": n, "image_id": n, **entry} for n in range(len(files))],
            "categories": [{"id": number, "name": name} for number, name in categories],
        }
    )


def make(root, images, texts):
    """Images of 100 × 50, no two alike, and text files."""
    for name in [*images, *texts]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name in images:
        Image.new("RGB", (100, 50), zlib.crc32(name.encode()) >> 8).save(root / name, "PNG")
    for name, text in texts.items():
        (root / name).write_bytes(text.encode())
    return root


def found(data):
    """Each split's file stems, after checking that each image has just the usual dog."""
    for sample in data.split("+".join(data.splits)):
        np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-3)
        assert data.classes[sample.labels[0]] == "dog"
    return {name: [Path(sample.path).stem for sample in split] for name, split in data.splits.items()}
