"""Decoding a JPEG. Most decoders paint over damaged data, so this uses one that passes on libjpeg's warnings."""

import re

import numpy as np
import simplejpeg

_LOST = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_PADDING = 8  # bytes, which webcams add


def decode_jpeg(data: bytes, is_grey: bool) -> np.ndarray:
    try:
        return simplejpeg.decode_jpeg(data, "GRAY" if is_grey else "RGB")
    except ValueError as error:
        if _has_plain_header(data) and _is_damage(str(error), data):
            raise
    # It also refuses sound files with an odd header or a rare subsampling, as some cameras write them.
    import imagecodecs

    return imagecodecs.jpeg8_decode(data)


def _has_plain_header(data: bytes) -> bool:
    """If so, a warning is about the coded pixels."""
    try:
        return bool(simplejpeg.decode_jpeg_header(data))
    except (ValueError, KeyError):  # the second for a subsampling that it has no name for
        return False


def _is_damage(warning: str, data: bytes) -> bool:
    if left_over := _LEFT_OVER.search(warning):
        count = int(left_over[1])
        return count >= _PADDING and bytes(count) + bytes.fromhex(f"ff{left_over[2]}") not in data
    return bool(_LOST.search(warning))
