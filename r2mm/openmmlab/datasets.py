"""A labelled folder, in any layout that ``data.read`` knows, as an mmengine dataset."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine.dataset import COLLATE_FUNCTIONS, BaseDataset, force_full_init

from r2mm.data.classification import read_classified
from r2mm.data.images import View, open_image
from r2mm.data.read import read_any, read_dataset
from r2mm.data.resizing import center_crop
from r2mm.data.samples import LabelledImages, Sample
from r2mm.data.scaled import CACHE_BYTES
from r2mm.errors import UserError
from r2mm.machine import cores
from r2mm.openmmlab.sampler import Draw
from r2mm.openmmlab.transforms import bands_from

_LOADING = ("LoadImageFromFile", "LoadImage")
READINGS: dict[tuple, Any] = {}  # a run's loaders share one; the next run clears them


def remember(root: str | Path, data: Any) -> None:
    """The data sets of this run take ``data`` as what the folder holds."""
    key = ("detect", data.box_type) if isinstance(data, LabelledImages) else ("classify", None)
    READINGS[(str(root), *key)] = data


def training_data(root: str, task: str | None = None, boxes: str | None = None) -> Any:
    """The data with a validation split. Without a ``task`` or a kind of ``boxes``, the labels decide."""
    if (root, task, boxes) not in READINGS:
        found = read_classified(root) if task == "classify" else (read_dataset if task else read_any)(root, boxes)
        remember(root, data := found.for_training())
        READINGS[root, "detect" if isinstance(data, LabelledImages) else "classify", boxes] = data
        return data
    return READINGS[root, task, boxes]


def subset(data: Any, split: Any, indices: int | Sequence[int] | None) -> Any:
    """As mmengine takes a data set's ``indices``: so many from the start or the end, or those listed."""
    if indices is None:
        return split
    rows = range(len(split))
    chosen = (rows[:indices] if indices >= 0 else rows[indices:]) if isinstance(indices, int) else indices
    if not len(chosen) or not all(-len(split) <= row < len(split) for row in chosen):
        raise UserError(f"a data set's indices cannot be {indices}: it has {len(split)} images")
    return data.take(split, list(chosen))


def folder_data(root: str, task: str, boxes: str | None, classes: Sequence[str] | None) -> Any:
    data = training_data(str(root), task, boxes)
    return data.with_classes(classes) if classes and tuple(classes) != data.classes else data


def image_ids(samples: Sequence[Sample]) -> list:
    """Those of the label files, where each image has its own."""
    own = [sample.image_id for sample in samples]
    return own if None not in own and len(set(own)) == len(own) else list(range(len(samples)))


@DATASETS.register_module()
class DetectionFolder(BaseDataset):
    """Works with mmdet's pipelines too, in which ``LoadImage`` takes the place of ``LoadImageFromFile``.

    Args:
        bands: Their ``count``, the network's ``channels``, and those ``chosen``.
        intensity: The raw values that become 0 and 255, for all bands or for each.
        boxes: ``'upright'`` or ``'oriented'``.
        tiling: ``dict(scale=..., crops=...)`` makes an epoch that many crops, which ``FastMosaic`` draws.
    """

    def __init__(
        self,
        split: str,
        pipeline: Sequence[dict] = (),
        bands: Mapping | None = None,
        intensity: Sequence | None = None,
        boxes: str = "upright",
        tiling: Mapping | None = None,
        **kwargs: Any,
    ) -> None:
        self.split, self.bands, self.boxes, self.tiling = split, bands_from(bands, intensity), boxes, tiling
        load = dict(type="LoadImage", bands=bands, intensity=intensity)
        if unread := [key for key in ("ann_file", "data_prefix", "filter_cfg") if kwargs.get(key)]:
            raise UserError(f"DetectionFolder takes all that data_root holds, and cannot obey {unread[0]}")
        if any(step["type"] == "FastMosaic" for step in pipeline[1:]):
            raise UserError("FastMosaic reads its own images, so no step of a pipeline can come before it")
        steps = [step for index, step in enumerate(pipeline) if step["type"] != "LoadImage" or not index]
        steps = [{**step, **load} if str(step["type"]).endswith(_LOADING) else step for step in steps]
        super().__init__(pipeline=steps, serialize_data=False, **kwargs)

    def load_data_list(self) -> list[Sample]:
        data = folder_data(self.data_root, "detect", self.boxes, self._metainfo.get("classes"))
        # A metric is given the metainfo and no data set, so this tells it where the labels are.
        self._metainfo |= dict(classes=data.classes, labels=(str(self.data_root), self.boxes, self.split))
        self.data = data
        return data.split(self.split)

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        super().full_init()
        self.ids = image_ids(self.data_list)
        readers = [step for step in self.pipeline.transforms if hasattr(step, "read_from")]
        if self.tiling and not readers:
            raise UserError("tiling needs a training pipeline that starts with FastMosaic, as sbdet_n's does")
        for step in readers:
            step.read_from(self.data_list, self.bands, self.tiling)
        self.draws_its_own = bool(readers)

    @force_full_init
    def __len__(self) -> int:
        return self.tiling["crops"] if self.tiling else len(self.data_list)

    def _identity(self, index: int) -> dict[str, Any]:
        index = int(index) % len(self.data_list)
        sample = self.data_list[index]
        place = dict(img_id=self.ids[index], sample_idx=index, img_path=sample.path)
        return dict(**place, width=sample.width, height=sample.height)

    @force_full_init
    def get_data_info(self, index: int) -> dict[str, Any]:
        sample = self.data_list[index % len(self.data_list)]
        columns = (sample.shapes.values.tolist(), sample.labels.tolist(), (sample.crowd | sample.difficult).tolist())
        instances = [
            dict(bbox=box, bbox_label=label, ignore_flag=int(flag)) for box, label, flag in zip(*columns, strict=True)
        ]
        for instance, mask in zip(instances, sample.masks or (), strict=False):
            instance["mask"] = mask
        return dict(**self._identity(index), instances=instances)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, Draw):
            index.seed_transforms()
        return super().__getitem__(index)

    def prepare_data(self, index: int) -> Any:
        if not self.draws_its_own:
            return self.pipeline(self.get_data_info(index))
        return self.pipeline(self._identity(index) | (vars(index) if isinstance(index, Draw) else {}))


@DATASETS.register_module()
class ClassificationFolder(torch.utils.data.Dataset):
    """Gives whole batches ``(N, C, size, size)`` from 0 to 255; the model augments them on its device.

    Args:
        turned: Turn each image once, by a seeded multiple of 90°, as in Rotated MNIST.
        indices: Use only this many images, or these.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        size: int,
        channels: int = 3,
        turned: bool = False,
        bands: Mapping | None = None,
        intensity: Sequence | None = None,
        metainfo: Mapping | None = None,
        indices: int | Sequence[int] | None = None,
    ) -> None:
        self.data = folder_data(data_root, "classify", None, (metainfo or {}).get("classes"))
        chosen, self.metainfo = subset(self.data, self.data.split(split), indices), {"classes": self.data.classes}
        self.size, self.bands = size, bands_from(bands or dict(count=channels, channels=channels), intensity)
        self.images, self.labels = chosen.images, chosen.labels
        self.turns = np.random.default_rng(0).integers(4 if turned else 1, size=len(self))
        self.cache = None
        if "train" in split and len(self) * size**2 * channels * (4 if intensity else 1) <= CACHE_BYTES:
            with ThreadPoolExecutor(cores()) as pool:
                load = pool.map if isinstance(self.images, list) else map
                self.cache = np.stack(list(load(self._image, range(len(self)))))

    def __len__(self) -> int:
        return len(self.labels)

    def _image(self, index: int) -> np.ndarray:
        image = self.images[index]
        if isinstance(image, str) or image.shape != (self.size, self.size, self.bands.channels):
            image = center_crop(View(open_image(image), self.bands).read(), self.size)
        return np.rot90(image, self.turns[index]) if self.turns[index] else image

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        images = np.stack([self._image(i) for i in indices]) if self.cache is None else self.cache[indices]
        return {"inputs": torch.from_numpy(images).permute(0, 3, 1, 2), "labels": torch.tensor(self.labels[indices])}


@COLLATE_FUNCTIONS.register_module()
def already_collated(batch: Any) -> Any:
    return batch
