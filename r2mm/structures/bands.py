"""Which of an image's bands a model sees, and how their values become the network's 0 to 255."""

from dataclasses import dataclass

MAX_BANDS = 16
GREY = 114  # of padding, and of pixels with no data


@dataclass(frozen=True)
class Bands:
    """``data.images`` measures and applies this.

    Attributes:
        count: The bands that the model was trained on.
        channels: Of the network's input: ``count``, or 3 where grey is repeated.
        chosen: The bands to take from a file, in order and counted from 1. By default all.
        intensity: Each band's raw values that become 0 and 255, for images deeper than 8 bits.
    """

    count: int = 3
    channels: int = 3
    chosen: tuple[int, ...] | None = None
    intensity: tuple[tuple[float, float], ...] | None = None
