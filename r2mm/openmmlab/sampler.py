"""A sampler that gives each sample its own seed, so that no draw depends on workers or on a resume."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler, InfiniteSampler


class Draw(int):
    """An index that also tells a loader worker, which never sees the runner, where training stands."""

    seed: tuple[int, ...]
    epochs_left: float  # this one included

    @classmethod
    def of(cls, index: int, sampler: Any, epoch: int, position: int) -> "Draw":
        draw = cls(index)
        draw.seed = (sampler.seed, epoch, position * sampler.world_size + sampler.rank)
        draw.epochs_left = sampler.max_epochs - epoch
        return draw

    def seed_transforms(self) -> None:
        np.random.seed(self.seed)
        random.seed(np.random.randint(2**31))


@DATA_SAMPLERS.register_module()
class SeededSampler(DefaultSampler):
    max_epochs = float("inf")  # the runner sets it

    def __iter__(self) -> Iterator[Draw]:
        return (Draw.of(index, self, self.epoch, position) for position, index in enumerate(super().__iter__()))


@DATA_SAMPLERS.register_module()
class SeededInfiniteSampler(InfiniteSampler):
    max_epochs = float("inf")

    def __iter__(self) -> Iterator[Draw]:
        for position, index in enumerate(super().__iter__()):
            yield Draw.of(index, self, position * self.world_size // self.size, position)


def _seeded_items(dataset: Any, draws: Sequence[int]) -> list:
    items = []
    for draw in draws:
        if isinstance(draw, Draw):
            draw.seed_transforms()
        items.append(dataset[draw])
    return items


def obey_draws(dataset: Any) -> None:
    """Seed the transforms of any data set, mmdet's own and its wrappers too. A loader prefers ``__getitems__``."""
    if not hasattr(dataset, "__getitems__"):
        dataset.__getitems__ = partial(_seeded_items, dataset)


def sampler_of(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)
