"""The one description of what a model takes: its bands, and the scale at which it sees them."""

from dataclasses import dataclass, field

from r2mm.structures.bands import Bands
from r2mm.structures.object_sizes import ObjectSizes

MULTIPLE = 32


@dataclass(frozen=True)
class ModelInput:
    """A network takes the bands from 0 to 1, and holds any further normalisation itself.

    Attributes:
        size: The side of what training saw: a whole image's long side, a crop, or a classifier's square.
        short_side: A further limit on a whole image's short side, which mmdet's pipelines may set.
        crop: The share of the short side that a classifier sees.
        scale: The network's pixels for each of the image's. If ``None``, images are fitted to ``size``.
        multiple: What the sides of a detector's input must be multiples of.
        tile: The longest side, in the network's pixels, that runs in one piece at a ``scale``. Without one, ``size``.
        overlap: Of tiles, in the network's pixels.
        image_sides: The least, median and greatest long side of the images that the run had.
        pixel_size: Of those images, in metres, where their files agree on one.
        object_sizes: Those of its labels.
    """

    size: int
    bands: Bands = field(default_factory=Bands)
    short_side: int | None = None
    crop: float = 1.0
    scale: float | None = None
    multiple: int = MULTIPLE
    tile: int = 1280
    overlap: int = 96
    image_sides: tuple[int, int, int] | None = None
    pixel_size: float | None = None
    object_sizes: ObjectSizes | None = None

    def scale_for(self, width: float, height: float) -> float:
        """The scale at which training would have seen an image of this size."""
        long, short = max(width, height), min(width, height)
        return self.scale or min(self.size / long, (self.short_side or self.size) / short)
