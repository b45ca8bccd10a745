"""What a data set holds, as a dict and as text."""

from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from r2mm.data.classification import ClassifiedImages
from r2mm.data.samples import LabelledImages, Sample
from r2mm.text import printable

_PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
_COUNTS = {
    "images": "images",
    "empty_images": "  with no box",
    "boxes": "boxes",
    "usable_boxes": "  usable",
    "crowd_boxes": "  crowd",
    "boxes_without_area": "  without area",
    "difficult_boxes": "  marked difficult",
    "most_boxes_in_an_image": "most in one image",
}
_SIZES = {"box_size": "box size", "image_size": "image size"}


def summarize(data: LabelledImages | ClassifiedImages) -> dict[str, Any]:
    """Counts and sizes for each split, ready for JSON. A size is the square root of an area, in pixels."""
    splits = {}
    for name in data.splits:
        split: Any = data.splits[name]
        splits[name] = {
            "images": len(split),
            **(_describe_boxes(split, data.without_area) if isinstance(data, LabelledImages) else {}),
            "per_class": dict(zip(data.classes, data.class_counts(split).tolist(), strict=True)),
        }
    return {
        "root": str(data.root),
        "layout": data.layout,
        **({"box_type": data.box_type} if isinstance(data, LabelledImages) else {}),
        "classes": list(data.classes),
        "bands": [
            {"bands": bands, "dtype": str(dtype), "images": count}
            for (bands, dtype), count in data.image_kinds.most_common()
        ],
        "splits": splits,
        "problems": list(data.problems),
    }


def _describe_boxes(samples: list[Sample], without_area: dict[str, int]) -> dict[str, Any]:
    areas = np.concatenate([np.empty(0), *(sample.shapes.areas for sample in samples)])
    left_out = sum(without_area.get(sample.path, 0) for sample in samples)
    crowd = sum(int(sample.crowd.sum()) for sample in samples)
    return {
        "empty_images": sum(not len(sample) for sample in samples),
        "boxes": len(areas) + left_out,
        "usable_boxes": len(areas) - crowd,
        "crowd_boxes": crowd,
        "boxes_without_area": left_out,
        "difficult_boxes": sum(int(sample.difficult.sum()) for sample in samples),
        "most_boxes_in_an_image": max((len(sample) for sample in samples), default=0),
        "box_size": _sizes(areas),
        "image_size": _sizes(np.array([sample.width * sample.height for sample in samples])),
    }


def _sizes(areas: np.ndarray) -> dict[str, float]:
    if not len(areas):
        return {}
    values = np.percentile(np.sqrt(areas), list(_PERCENTILES.values())).round(1)
    return dict(zip(_PERCENTILES, values.tolist(), strict=True))


def print_summary(summary: dict[str, Any]) -> None:
    splits = list(summary["splits"].values())
    table = Table(box=None, pad_edge=False)
    table.add_column(overflow="fold")
    for name in summary["splits"]:
        table.add_column(Text(name), justify="right", no_wrap=True)
    for key, title in _COUNTS.items():
        if any(split.get(key) for split in splits):
            table.add_row(title, *(f"{split[key]:,}" for split in splits))
    for key, title in _SIZES.items():
        if any(split.get(key) for split in splits):
            sizes = ["{median:.0f} ({p5:.0f}-{p95:.0f})".format(**s[key]) if s[key] else "" for s in splits]
            table.add_row(f"{title}, median (5-95%)", *sizes)
    table.add_row()
    for name in summary["classes"]:
        table.add_row(Text(printable(name)), *(f"{split['per_class'][name]:,}" for split in splits))

    console = Console(markup=False, emoji=False, highlight=False)
    heading = f"{summary['root']}: {summary['layout']} layout, {len(summary['classes'])} classes"
    heading += f", {summary['box_type']} boxes" if "box_type" in summary else ""
    console.print(printable(heading), soft_wrap=True)
    kinds = [f"{kind['bands']} of {kind['dtype']} in {kind['images']:,} images" for kind in summary["bands"]]
    console.print(f"bands: {'; '.join(kinds)}", end="\n\n", soft_wrap=True)
    console.print(table)
    console.print("\nProblems:" if summary["problems"] else "\nNo problems found.")
    for problem in summary["problems"]:
        console.print(f"- {printable(problem)}", soft_wrap=True)
