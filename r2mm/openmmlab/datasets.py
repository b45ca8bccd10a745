"""A labelled folder, in any layout that ``read`` knows, as an mmengine dataset."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine.dataset import COLLATE_FUNCTIONS, BaseDataset, force_full_init

from r2mm.data.classification import read_classified
from r2mm.data.images import Intensity, read_image
from r2mm.data.read import read_dataset
from r2mm.data.resizing import center_crop, resize, with_channels
from r2mm.data.samples import Sample
from r2mm.machine import cores
from r2mm.openmmlab.sampler import Draw

CACHE_BYTES = 2 * 2**30


@lru_cache(maxsize=2)
def training_data(root: str, task: str) -> Any:
    """The data with a validation split. A run's loaders share one reading; the next run clears it."""
    return (read_dataset if task == "detect" else read_classified)(root).for_training()


def _split(root: str, task: str, split: str, metainfo: Mapping | None) -> tuple[Any, Any]:
    data = training_data(str(root), task)
    if metainfo and metainfo.get("classes"):
        data = data.with_classes(metainfo["classes"])
    return data, data.split(split)


@DATASETS.register_module()
class DetectionFolder(BaseDataset):
    """Works with mmdet's pipelines too. Their ``LoadImageFromFile`` reads as ``read_image`` does.

    ``tiles`` is the folder and split of tiles that were cut from this data, and are read in its place.
    """

    def __init__(
        self,
        split: str,
        pipeline: Sequence[dict] = (),
        intensity: Intensity | None = None,
        tiles: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        self.split, self.intensity, self.tiles = split, intensity, tiles
        self.cache: dict[int, np.ndarray] = {}
        steps = [step for step in pipeline if step["type"] != "LoadImage"]
        load = dict(type="LoadImage", intensity=intensity)
        steps = [load if step["type"].endswith("LoadImageFromFile") else step for step in steps]
        super().__init__(pipeline=steps, serialize_data=False, **kwargs)

    def load_data_list(self) -> list[Sample]:
        root, split = self.tiles or (self.data_root, self.split)
        data, samples = _split(root, "detect", split, self._metainfo)
        self._metainfo["classes"], self.layout = data.classes, data.layout
        return samples

    def full_init(self) -> None:
        super().full_init()
        size = getattr(self.pipeline.transforms[0], "source_size", 0) if self.pipeline.transforms else 0
        if size and not self.cache and len(self) * size**2 * 3 <= CACHE_BYTES:
            with ThreadPoolExecutor(cores()) as pool:  # before the workers fork, so that they share it
                self.cache = dict(enumerate(pool.map(lambda i: self.shrunk(i, size), range(len(self)))))

    def shrunk(self, index: int, size: int) -> np.ndarray:
        """An image in BGR, with a long side of at most ``size``."""
        if index in self.cache:
            return self.cache[index]
        image = read_image(self.data_list[index].path, self.intensity)
        if (scale := size / max(image.shape[:2])) < 1:
            image = resize(image, max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1))
        return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)

    @force_full_init
    def get_data_info(self, index: int) -> dict[str, Any]:

        sample = self.data_list[index]
        columns = (sample.boxes.tolist(), sample.labels.tolist(), (sample.crowd | sample.difficult).tolist())
        instances = [
            dict(bbox=box, bbox_label=label, ignore_flag=int(flag)) for box, label, flag in zip(*columns, strict=True)
        ]
        for instance, mask in zip(instances, sample.masks or (), strict=False):
            instance["mask"] = mask
        identity = dict(img_id=int(index), sample_idx=int(index), img_path=sample.path)
        return dict(**identity, width=sample.width, height=sample.height, instances=instances)

    def __getitem__(self, index: int) -> Any:
        if isinstance(index, Draw):
            index.seed_transforms()
        return super().__getitem__(index)

    def prepare_data(self, index: int) -> Any:
        extras = dict(source=self, epochs_left=getattr(index, "epochs_left", np.inf)) if self.mixes_images else {}
        return self.pipeline({**self.get_data_info(index), **extras})

    @property
    def mixes_images(self) -> bool:
        return any(hasattr(step, "source_size") for step in self.pipeline.transforms)


@DATASETS.register_module()
class ClassificationFolder(torch.utils.data.Dataset):
    """Gives whole batches of bytes ``(N, C, size, size)``; the model augments them on its device.

    Args:
        turned: Turn each image once, by a seeded multiple of 90°, as in Rotated MNIST.
        indices: Use only this many images.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        size: int,
        channels: int = 3,
        turned: bool = False,
        intensity: Intensity | None = None,
        metainfo: Mapping | None = None,
        indices: int | None = None,
    ) -> None:
        data, chosen = _split(data_root, "classify", split, metainfo)
        self.metainfo = {"classes": data.classes}
        self.size, self.channels, self.intensity = size, channels, intensity
        self.images, self.labels = chosen.images[:indices], chosen.labels[:indices]
        self.turns = np.random.default_rng(0).integers(4 if turned else 1, size=len(self))
        self.cache = None
        if len(self) * size**2 * channels <= CACHE_BYTES:
            with ThreadPoolExecutor(cores()) as pool:
                load = pool.map if isinstance(self.images, list) else map
                self.cache = np.stack(list(load(self._image, range(len(self)))))

    def __len__(self) -> int:
        return len(self.labels)

    def _image(self, index: int) -> np.ndarray:
        image = self.images[index]
        if isinstance(image, str):
            image = read_image(image, self.intensity)
        if image.shape != (self.size, self.size, self.channels):
            rgb = np.ascontiguousarray(np.broadcast_to(image, (*image.shape[:2], 3)))
            image = center_crop(with_channels(rgb, self.channels), self.size)
        return np.rot90(image, self.turns[index]) if self.turns[index] else image

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        images = np.stack([self._image(i) for i in indices]) if self.cache is None else self.cache[indices]
        return {"inputs": torch.from_numpy(images).permute(0, 3, 1, 2), "labels": torch.tensor(self.labels[indices])}


@COLLATE_FUNCTIONS.register_module()
def already_collated(batch: Any) -> Any:
    return batch
