"""Our scores as mmdet's metrics, and mmdet's metrics on our results."""

import contextlib
import io
import itertools
import math
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import torch
from mmdet.datasets.api_wrappers import COCO
from mmdet.registry import METRICS
from mmdet.structures import DetDataSample
from mmengine.dist import get_rank, get_world_size
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.structures import InstanceData

from r2mm.data.samples import LabelledImages, Sample
from r2mm.errors import UserError
from r2mm.evaluation.scoring import detection_scores, top_k_scores
from r2mm.inference.detections import Detections
from r2mm.openmmlab.boxes import from_mmdet
from r2mm.openmmlab.datasets import folder_data, image_ids

VALIDATION_SCORES = ("AP", "AP50", "AP75", "AP50_VOC07", "AP50_DOTA")


class GatheredMetric(BaseMetric):
    """Results are gathered through collectives, so nodes need no shared folder."""

    def __init__(self, prefix: str = "") -> None:
        super().__init__(collect_device="gpu", prefix=prefix)  # "gpu" means collectives, under gloo too


@METRICS.register_module()
class DetectionMetric(GatheredMetric):
    """COCO-style AP on a ``DetectionFolder``, and on VOC or DOTA data that benchmark's own."""

    dataset_meta: Any

    def process(self, data_batch: Any, data_samples: list[dict]) -> None:
        for sample in data_samples:
            boxes, *rest = (sample["pred_instances"][key] for key in ("bboxes", "labels", "scores"))
            self.results.append((sample["img_path"], Detections(from_mmdet(boxes), *(x.cpu().numpy() for x in rest))))

    def compute_metrics(self, results: list[tuple[str, Detections]]) -> dict[str, float]:
        if "labels" not in self.dataset_meta:
            raise UserError("DetectionMetric scores a DetectionFolder: give --data DIR, or use CocoMetric")
        (root, boxes, split), classes, found = self.dataset_meta["labels"], self.dataset_meta["classes"], dict(results)
        data = folder_data(root, "detect", boxes, classes)
        samples = [sample for sample in data.split(split) if sample.path in found]
        scores = detection_scores(samples, [found[sample.path] for sample in samples], classes, data.layout)
        return {key: scores[key] for key in VALIDATION_SCORES if key in scores}


@METRICS.register_module()
class TopKMetric(GatheredMetric):
    def process(self, data_batch: Any, data_samples: list[np.ndarray]) -> None:
        self.results.extend(zip(data_samples, data_batch["labels"].tolist(), strict=True))

    def compute_metrics(self, results: list[tuple[np.ndarray, int]]) -> dict[str, float]:
        return top_k_scores(*map(np.array, zip(*results, strict=True)))


def _as_coco(samples: Sequence[Sample], categories: dict[Any, str]) -> Any:
    images, ids, annotations = [], list(categories), list[dict]()
    for image_id, sample in zip(image_ids(samples), samples, strict=True):
        images.append(dict(id=image_id, file_name=sample.path, width=sample.width, height=sample.height))
        for index, (left, top, right, bottom) in enumerate(sample.boxes.tolist()):
            place = dict(id=len(annotations) + 1, image_id=image_id, category_id=ids[sample.labels[index]])
            size = dict(bbox=[left, top, right - left, bottom - top], area=float(sample.areas[index]))
            mask = dict(segmentation=sample.masks[index]) if sample.masks else {}
            annotations.append(
                dict(**place, **size, **mask, iscrowd=int(sample.crowd[index] | sample.difficult[index]))
            )
    coco = COCO()
    coco.dataset = dict(info={}, images=images, annotations=annotations)
    coco.dataset["categories"] = [dict(id=number, name=name) for number, name in categories.items()]
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    coco.img_ann_map, coco.cat_img_map = coco.imgToAnns, coco.catToImgs
    return coco


def _category_ids(data: LabelledImages, named: dict[str, Any]) -> list:
    """Each class's own, and an unused one for a class that the files lack."""
    own = [named.get(name) for name in data.classes]
    known = [number for number in own if number is not None]
    if len(set(known)) < len(known) or len(set(map(type, known))) > 1:
        own, known = [None] * len(own), []
    if known and isinstance(known[0], str):
        return [f"no id {index}" if number is None else number for index, number in enumerate(own)]
    unused = itertools.count(max(known, default=0) + 1)
    return [next(unused) if number is None else number for number in own]


def _number_classes(metric: Any, ids: list) -> None:
    """COCO's evaluator sorts the ids, and the class table takes them to be so. So the labels are put in that order."""
    metric.cat_ids, write = sorted(ids), metric.results2json
    ranks = np.array([metric.cat_ids.index(number) for number in ids])
    metric.results2json = lambda results, prefix: write([{**r, "labels": ranks[r["labels"]]} for r in results], prefix)


def give_labels(evaluator: Evaluator, data: LabelledImages, samples: Sequence[Sample]) -> None:
    """A ``CocoMetric`` with no ``ann_file`` gets the folder's labels, under the files' own image and category ids."""
    metric: Any
    for metric in evaluator.metrics:
        if not isinstance(metric, GatheredMetric) and data.box_type != "upright":
            raise UserError(f"{type(metric).__name__} cannot score {data.box_type} boxes; DetectionMetric does")
        if not hasattr(metric, "_coco_api"):
            continue
        if not (coco := metric._coco_api):
            ids = _category_ids(data, data.category_ids)
            metric._coco_api = _as_coco(samples, dict(zip(ids, data.classes, strict=True)))
        else:
            ids = _category_ids(data, {category["name"]: number for number, category in coco.cats.items()})
            for number, name in zip(ids, data.classes, strict=True):
                coco.cats.setdefault(number, dict(id=number, name=name))
            for number, sample in zip(image_ids(samples), samples, strict=True):
                if _stem(coco.imgs.get(number, {}).get("file_name", "")) != _stem(sample.path):
                    raise UserError(f"CocoMetric's ann_file does not describe {sample.path}: leave ann_file out")
        metric.img_ids = image_ids(samples)
        _number_classes(metric, ids)


def _stem(path: str) -> str:
    return PureWindowsPath(path).stem  # which takes either slash


def as_data_samples(samples: Sequence[Sample], found: Sequence[Detections]) -> list[DetDataSample]:
    """This process's share, as mmdet's loop would give it to metrics and hooks."""
    outputs = []
    for index, image_id in list(enumerate(image_ids(samples)))[get_rank() :: get_world_size()]:
        sample, one = samples[index], found[index]
        shape, ignored = (sample.height, sample.width), sample.crowd | sample.difficult
        meta = dict(img_id=image_id, sample_idx=index, img_path=sample.path, ori_shape=shape, img_shape=shape)
        parts = dict(pred_instances=one, gt_instances=sample[~ignored], ignored_instances=sample[ignored])
        outputs.append(DetDataSample(metainfo=meta, **{name: _instance_data(part) for name, part in parts.items()}))
    return outputs


def _instance_data(objects: Any) -> InstanceData:
    arrays = dict(bboxes=objects.shapes.values, labels=objects.labels, scores=getattr(objects, "scores", None))
    return InstanceData(**{name: torch.tensor(array) for name, array in arrays.items() if array is not None})


def further_scores(evaluator: Evaluator, outputs: list[DetDataSample], images: int) -> dict[str, Any]:
    """Those of the config's metrics that are not ours."""
    if not (metrics := [metric for metric in evaluator.metrics if not isinstance(metric, GatheredMetric)]):
        return {}
    others = Evaluator(metrics)
    others.process(outputs)
    scores = others.evaluate(images)
    return {key: value for key, value in scores.items() if not (isinstance(value, float) and math.isnan(value))}
