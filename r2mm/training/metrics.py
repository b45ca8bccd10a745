"""Validation scores. Results are gathered through collectives, so nodes need no shared folder."""

from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from r2mm.data.drawing import contact_sheet, draw_objects
from r2mm.data.images import read_image, write_image
from r2mm.data.resizing import letterbox
from r2mm.evaluation.scoring import detection_scores, top_k_scores
from r2mm.inference.detections import Detections
from r2mm.structures.boxes import UprightBoxes
from r2mm.text import printable

PICTURED, CELL = 8, 480


class GatheredMetric(BaseMetric):
    """The runner gives it its loader's ``dataset`` and the ``work_dir``."""

    dataset: Any
    work_dir: Path

    def __init__(self) -> None:
        super().__init__(collect_device="gpu", prefix="")  # "gpu" means collectives, under gloo too


@METRICS.register_module()
class DetectionMetric(GatheredMetric):
    """COCO-style AP, VOC07's on VOC data, and a picture of the first images' predictions."""

    def process(self, data_batch: Any, data_samples: list[dict]) -> None:
        for sample in data_samples:
            boxes, *rest = (sample["pred_instances"][key].cpu().numpy() for key in ("bboxes", "labels", "scores"))
            self.results.append((sample["img_id"], Detections(UprightBoxes(boxes), *rest)))

    def compute_metrics(self, results: list[tuple[int, Detections]]) -> dict[str, float]:
        by_image, classes = dict(results), self.dataset.metainfo["classes"]
        samples, found = [self.dataset.data_list[index] for index in by_image], list(by_image.values())
        pictures = []
        for sample, one in zip(samples[:PICTURED], found, strict=False):
            one = one[one.scores > 0.25]
            image = read_image(sample.path, self.dataset.intensity)
            image, placement = letterbox(image, CELL / max(image.shape[:2]))
            placed = Detections(UprightBoxes(placement.place(one.boxes)), one.labels, one.scores)
            pictures.append(draw_objects(image, placed, classes, one.scores))
        write_image(self.work_dir / "predictions.jpg", contact_sheet(pictures, cell=CELL))
        scores = detection_scores(samples, found, classes, self.dataset.layout)
        per_class = (f"{printable(name)} {ap:.3f}" for name, ap in scores["AP_per_class"].items() if ap is not None)
        print_log(f"AP per class, on {len(results)} images: {', '.join(per_class)}", "current")
        return {key: scores[key] for key in ("AP", "AP50", "AP75", "AP50_VOC07") if key in scores}


@METRICS.register_module()
class TopKMetric(GatheredMetric):
    def process(self, data_batch: Any, data_samples: list[np.ndarray]) -> None:
        self.results.extend(zip(data_samples, data_batch["labels"].tolist(), strict=True))

    def compute_metrics(self, results: list[tuple[np.ndarray, int]]) -> dict[str, float]:
        return top_k_scores(*map(np.array, zip(*results, strict=True)))
