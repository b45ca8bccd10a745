"""Lost pixels are named. What is only odd is read."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from r2mm.data.images import check_image, read_image
from r2mm.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def encoded(**options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def spliced(data, place, removed, inserted=b""):
    return data[:place] + inserted + data[place + removed :]


@pytest.mark.parametrize("options", [{}, dict(progressive=True), dict(restart_marker_rows=1)])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: spliced(data, len(data) // 2, 512, bytes(512)),
        lambda data: spliced(data, len(data) // 2, 300),
        lambda data: spliced(data, len(data) // 2, 0, data[-400:-100]),
        lambda data: spliced(data, len(data) // 2, 2, b"\xff\xd9"),
        lambda data: spliced(data, data.index(b"\xff\xc4") + 5, 16, b"\xf0" * 16),
    ],
    ids=["zeroed", "lost", "repeated", "marker", "huffman-table"],
)
def test_damage_is_named(tmp_path, damage, options):
    (tmp_path / "a.jpg").write_bytes(damage(encoded(**options)))
    with pytest.raises(UserError, match=r"a\.jpg: .*damaged"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    "oddity",
    [
        lambda data: data + b"a phone's trailer" * 20,
        lambda data: spliced(data, len(data) - 2, 0, bytes(200)),
        lambda data: spliced(data, len(data) - 2, 0, b"\1\2\3\4\5\6"),
        lambda data: spliced(data, data.index(b"\xff\xdb"), 0, b"between two segments"),
        lambda data: spliced(data, data.index(b"JFIF") + 5, 1, b"\3"),
        lambda data: spliced(data, data.index(b"\xff\xda") + 12, 1, b"\0"),
    ],
    ids=["trailer", "zero-padding", "webcam-padding", "header-gap", "version", "scan-parameters"],
)
def test_oddities_change_nothing(tmp_path, oddity):
    (tmp_path / "a.jpg").write_bytes(oddity(encoded()))
    np.testing.assert_array_equal(read_image(check_image(tmp_path / "a.jpg")), Image.open(io.BytesIO(encoded())))


@pytest.mark.parametrize("factors", [0x411111, 0x121111, 0x211111])
def test_rare_subsampling(tmp_path, factors):
    cv2.imwrite(str(tmp_path / "a.jpg"), PIXELS, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors])
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), image)
