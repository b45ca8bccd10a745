import gzip
import struct

import numpy as np
import pytest

from r2mm.data.classification import read_classified
from r2mm.data.images import write_image
from r2mm.data.read import read_any
from r2mm.data.report import print_summary, summarize
from r2mm.errors import UserError


def make_images(root, *names):
    for name in names:
        write_image(root / name, np.zeros((4, 4, 3), np.uint8))
    return root


def test_idx_files_and_a_stratified_hold_out(tmp_path):
    labels = np.repeat(np.uint8([0, 1]), [70, 30])
    images = struct.pack(">4I", 0x803, 100, 2, 3) + labels.repeat(6).tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 100) + labels.tobytes())
    data = read_classified(tmp_path).for_training()
    val = data.split("val")
    assert val.images.shape == (10, 2, 3, 1) and len(data.held_out) == 10 and len(data.split("train+val")) == 100
    assert val.labels.tolist() == val.images[:, 0, 0, 0].tolist() == [0] * 7 + [1] * 3
    assert data.with_classes(["1", "0"]).split("val").labels.tolist() == [1] * 7 + [0] * 3
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images)[:-12])
    with pytest.raises(UserError, match=r"ubyte\.gz: a damaged IDX file"):
        read_classified(tmp_path)


@pytest.mark.parametrize(
    ("names", "label", "files"),
    [
        ("batches.meta.txt", [1], [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]),
        ("fine_label_names.txt", [0, 1], ["train.bin", "test.bin"]),
    ],
)
def test_cifar_binary_files(tmp_path, capsys, names, label, files):
    (tmp_path / names).write_text("apple\nbear\n\n")
    for name in files:
        (tmp_path / name).write_bytes(bytes(label + [10] * 1024 + [20] * 1024 + list(range(32)) * 32))
    data = read_any(tmp_path)
    assert data.split("test").images[0, 3, 7].tolist() == [10, 20, 7]
    assert summarize(data)["splits"]["train"]["per_class"] == {"apple": 0, "bear": len(files) - 1}
    print_summary(summarize(data))
    assert "cifar layout, 2 classes" in capsys.readouterr().out
    (tmp_path / files[0]).write_bytes(bytes(100))
    with pytest.raises(UserError, match="cut short"):
        read_any(tmp_path)


def test_class_folders(tmp_path):
    flat = read_any(make_images(tmp_path / "flat", "zip/train/a.png", "zip/кот/b.png", "zip/c.png"))
    assert flat.classes == ("train", "кот") and flat.split("train").labels.tolist() == [0, 1]
    assert flat.problems == ["images outside the class folders, left out: 1 (zip/c.png)"]
    root = make_images(tmp_path / "split", "train/a/1.png", "train/a/2.png", "train/b/3.png", "test/b/4.png")
    data = read_any(root).for_training()
    assert data.split("test").images == [str(root / "test/b/4.png")] and data.split("test").labels == [1]
    assert data.held_out in (["train/a/1.png"], ["train/a/2.png"])


@pytest.mark.parametrize("pattern", ["images/{}/a.png", "{}/images/a.png"])
def test_detection_folders_without_labels_are_not_classes(tmp_path, pattern):
    with pytest.raises(UserError, match="no COCO JSON"):
        read_any(make_images(tmp_path, pattern.format("train"), pattern.format("val")))


def test_real_mnist(real_data):
    data = read_any(real_data / "mnist").for_training()
    assert {name: len(split) for name, split in data.splits.items()} == {
        "train": 55000,
        "val": 5000,
        "test": 10000,
    }
    assert data.split("test").labels[:5].tolist() == [7, 2, 1, 0, 4]
