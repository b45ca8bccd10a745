"""What the network sees: crops at a scale that suits the objects, or whole images."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from mmengine import Config

from r2mm.data.samples import Sample
from r2mm.errors import UserError
from r2mm.openmmlab.configs import AUTO, of_type
from r2mm.structures.inputs import MULTIPLE, ModelInput
from r2mm.training.planning.facts import Machine, Say

# In the network's pixels, whose finest cells are 8. An object's size is the root of its area.
TYPICAL_OBJECT, TYPICAL_WIDTH, SMALLEST_CLASS = 32, 15, 20
SMALL_OBJECT = 12  # a quarter of the objects may fall below this
LEAST_CROP, USUAL_CROP, MOST_CROP = 64, 160, 384
ROOM = 1.25  # of a crop or an overlap, over the objects that it must hold
MOST_ENLARGING = 2


def _rounded_up(size: float) -> int:
    return math.ceil(size / MULTIPLE - 1e-6) * MULTIPLE


class Objects:
    """The sizes of a split's objects and images, in the images' pixels."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        counted = [sample.counted for sample in samples]
        self.short, self.long = np.sort(np.concatenate([sample.shapes.sides for sample in counted])).T
        self.sizes = np.sqrt(self.short * self.long)
        images = np.array([max(sample.width, sample.height) for sample in samples])
        self.image = float(np.median(images))
        self.shares = self.sizes / images.repeat([len(sample) for sample in counted])
        labels = np.concatenate([sample.labels for sample in counted])
        classes = [labels == label for label in np.unique(labels)]
        self.smallest_class = min(float(np.median(self.sizes[own])) for own in classes)
        self.large = max(float(np.percentile(self.long[own], 90)) for own in classes)

    @property
    def whole_image_size(self) -> float:
        """The long side at which few objects are too small."""
        return min(SMALL_OBJECT / float(np.percentile(self.shares, 25)), self.image)

    @property
    def scale(self) -> float:
        """The least at which the objects are plain to see."""
        typical = max(TYPICAL_OBJECT / np.median(self.sizes), TYPICAL_WIDTH / np.median(self.short))
        needed = SMALL_OBJECT / np.percentile(self.sizes, 25)
        wanted = min(max(typical, SMALLEST_CLASS / self.smallest_class), MOST_ENLARGING)
        holds_the_large = max(MOST_CROP / ROOM / self.large, needed)
        return float(f"{min(wanted, holds_the_large):.2g}")

    def crop(self, scale: float) -> int:
        wanted = np.clip(ROOM * self.large * scale, USUAL_CROP, MOST_CROP)
        return _rounded_up(max(min(wanted, self.image * scale), LEAST_CROP))

    def overlap(self, scale: float, size: int) -> int:
        return int(np.clip(ROOM * self.large * scale, 32, max(size, 32)))


def stated_tiling(cfg: Config) -> dict | None:
    """Its ``scale`` and ``overlap``, each a number or ``'auto'``."""
    tiling = {} if cfg.get("tiling") == AUTO else cfg.get("tiling")
    if tiling is None or tiling is False:
        return None
    if not isinstance(tiling, Mapping) or set(tiling) - {"scale", "overlap", "_delete_"}:
        raise UserError(f"tiling must be None, 'auto' or dict(scale=..., overlap=...), not {tiling!r}")
    scale, overlap = tiling.get("scale", AUTO), tiling.get("overlap", AUTO)
    if (
        not all(value == AUTO or (isinstance(value, int | float) and value >= 0) for value in (scale, overlap))
        or not scale
    ):
        raise UserError(f"tiling needs a scale over 0 and an overlap of 0 or more, not {dict(tiling)}")
    return dict(scale=scale, overlap=overlap)


def _inherit(cfg: Config, tiling: dict | None, earlier: ModelInput, say: Say) -> dict | None:
    if cfg.input_size == AUTO:
        cfg.input_size = earlier.size
        say(f"input_size: {earlier.size} px, as the checkpoint was trained")
    if not tiling or (tiling["scale"] == AUTO and not earlier.scale):
        return None
    return {key: getattr(earlier, key) if value == AUTO else value for key, value in tiling.items()}


def plan_sizes(
    cfg: Config, train: Sequence[Sample], machine: Machine, earlier: ModelInput | None, resumes: bool, say: Say
) -> None:
    """Settle ``input_size`` and ``tiling``. ``earlier`` is the input of a checkpoint that knows these classes."""
    tiling, objects = stated_tiling(cfg), Objects(train)
    is_auto = tiling == dict(scale=AUTO, overlap=AUTO)
    if not (cfg.get("input_size") and of_type(cfg.train_dataloader, "FastMosaic")):
        if tiling and not is_auto:
            raise UserError("tiling needs a config with an input_size and FastMosaic, such as sbdet_n")
        tiling = earlier = None
    if earlier:
        seen_at = earlier.scale or earlier.size / objects.image
        if resumes or 0.5 < seen_at / objects.scale < (2 if earlier.scale else 4):
            tiling = _inherit(cfg, tiling, earlier, say)
            is_auto = False
    if is_auto and cfg.input_size != AUTO and objects.whole_image_size <= 1.5 * cfg.input_size:
        tiling = None
    if tiling:
        scale = objects.scale if tiling["scale"] == AUTO else tiling["scale"]
        cfg.input_size = objects.crop(scale) if cfg.input_size == AUTO else cfg.input_size
        overlap = objects.overlap(scale, cfg.input_size) if tiling["overlap"] == AUTO else tiling["overlap"]
        tiling = dict(scale=scale, overlap=overlap)
        typical = np.median(objects.sizes) * scale
        say(f"tiling: crops of {cfg.input_size} px at scale {scale:g}, where a typical object is {typical:.0f} px")
    elif cfg.get("input_size") == AUTO:
        usual, needed = 640 if machine.is_gpu else 320, objects.whole_image_size
        cfg.input_size = _rounded_up(max(min(usual, objects.image), needed if needed <= 2 * usual else 0, LEAST_CROP))
        say(f"input_size: {cfg.input_size} px, for images of about {objects.image:.0f} px on this device")
    cfg.tiling = tiling
    for mosaic in of_type(cfg.train_dataloader, "FastMosaic"):
        defaults = dict(scale=0.25, mosaic=0.0) if tiling else dict(scale=0.5, mosaic=1.0)
        mosaic.update({key: value for key, value in defaults.items() if mosaic.get(key) == AUTO})
