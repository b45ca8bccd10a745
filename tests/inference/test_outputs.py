"""``r2mm predict``: its tables and pictures, and what it does when something goes wrong."""

import csv
import json
import re
import signal
import sys
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from blobs import BlobFinder, bars

import r2mm
from r2mm.data.images import list_images, open_image, read_image, write_image
from r2mm.errors import UserError
from r2mm.inference.predict import predict_to_folder
from r2mm.inference.writers import FORMATS, pictures, tables

IN, OUT = Path("in"), Path("out")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records(folder=OUT):
    return json.loads((folder / "predictions.json").read_text(encoding="utf-8"))


def counts(folder=OUT):
    return list(csv.reader((folder / "counts.csv").read_text(encoding="utf-8").splitlines()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_video(name, frames=12, rate=10.0, codec="MJPG", backend=cv2.CAP_FFMPEG, size=(160, 120)):
    writer, rng = cv2.VideoWriter(name, backend, cv2.VideoWriter.fourcc(*codec), rate, size), np.random.default_rng(0)
    for index in range(frames):
        writer.write(bars(index % 4, size) | rng.integers(0, 64, (*size[::-1], 3), np.uint8))
    writer.release()
    return Path(name)


def read_video(path):
    reader = cv2.VideoCapture(str(path))
    return [reader.retrieve()[1] for _ in iter(reader.grab, False)], reader.get(cv2.CAP_PROP_FPS)


@contextmanager
def files_of_at_most(size):
    """Writing past this size really fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_each_result_stays_with_its_image_among_unreadable_ones(capsys):
    for name, count in {"b.png": 1, "b.jpg": 2, "b.png.jpg": 3, "e.png": 4, "f.png": 0}.items():
        write_image(IN / name, bars(count))
    for name in ("a.png", "c.png", "g.png"):
        (IN / name).write_bytes(b"")
    (IN / "d.png").write_bytes((IN / "b.png").read_bytes()[:200])
    out = Path("predictions")
    assert predict_to_folder(BlobFinder(), IN, None) == (out, 5, 4)
    found = [len(record["detections"]) if "error" not in record else record["image"] for record in records(out)]
    assert found == ["a.png", 2, 1, 3, "c.png", "d.png", 4, 0, "g.png"]
    assert counts(out)[3] == ["b.png.jpg", "2", "1"] and len(list_images(out / "drawn")) == 5
    assert capsys.readouterr().err.count("skipped") == 4


def test_an_oriented_model_adds_the_angle_and_the_corners():
    write_image("a.png", bars(2))
    predict_to_folder(BlobFinder("oriented"), Path("a.png"), OUT)
    tilted = max(records()[0]["detections"], key=lambda one: one["box"][0])
    np.testing.assert_allclose(tilted["oriented"][:4], [123.7, 30.5, 42, 15], atol=1.5)
    assert np.degrees(tilted["oriented"][4]) == pytest.approx(25, abs=2)
    np.testing.assert_allclose([*np.min(tilted["corners"], 0), *np.max(tilted["corners"], 0)], tilted["box"], atol=0.02)


def test_a_stack_is_predicted_by_plane_or_as_a_projection():
    planes = np.stack([bars(count)[..., 0] for count in (1, 0, 3)])
    tifffile.imwrite("stack.tif", planes, imagej=True, metadata={"axes": "ZYX"})
    assert predict_to_folder(BlobFinder(), Path("stack.tif"), OUT, formats=list(FORMATS))[1:] == (3, 0)
    assert [(one["plane"], len(one["detections"])) for one in records()] == [
        ({"z": 0}, 1),
        ({"z": 1}, 0),
        ({"z": 2}, 3),
    ]
    assert counts()[3] == ["stack.tif z2", "2", "1"] and len(list_images(OUT / "drawn")) == 3
    np.testing.assert_array_equal(tifffile.imread(OUT / "yolo/images/train/stack_z2.tif"), planes[2])
    features = json.loads((OUT / "geojson/stack.geojson").read_text())["features"]
    assert [feature["geometry"]["plane"]["z"] for feature in features] == [0, 2, 2, 2]
    for kind, expected in {"max": 3, "mean": 1}.items():
        (record,) = records(predict_to_folder(BlobFinder(), Path("stack.tif"), None, projection=kind).folder)
        assert record["projection"] == kind and len(record["detections"]) == expected


def test_the_reason_for_a_scale_is_recorded_for_each_image_and_printed_twice(capsys):
    for index in range(5):
        write_image(IN / f"{index}.png", bars(1, (160, 120 + index)))
    predictor = BlobFinder()
    predictor.reason = "{} px is a wider field"
    predict_to_folder(predictor, IN, OUT)
    assert re.findall(r"(\d).png: scale 1: 12. px is a wider field", capsys.readouterr().err) == ["0", "1"]
    assert (records()[4]["scale"], records()[4]["scale_reason"]) == (1, "124 px is a wider field")


def test_a_scene_shows_its_tiles_in_a_progress_bar(monkeypatch, capsys):
    class Tiling(BlobFinder):
        def find(self, source):
            self.progress(3, 4)
            print("a message redraws the bars", file=sys.stderr)
            time.sleep(0.3)
            return super().find(source)

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    write_image("scene.png", bars())
    predict_to_folder(Tiling(), Path("scene.png"), OUT)
    assert re.search("Tiles.* 75%", capsys.readouterr().err)


def test_a_colour_plane_is_saved_in_colour():
    planes = np.stack([bars(1) // np.array([1, 2, 4], np.uint8)] * 2)
    tifffile.imwrite("stack.tif", planes, imagej=True, metadata={"axes": "TYXS"})
    predict_to_folder(BlobFinder(), Path("stack.tif"), OUT, formats=["coco"])
    saved = open_image(OUT / "coco/stack_t1.tif")
    assert saved.is_colour and np.array_equal(saved.read(), planes[1])


def test_an_image_that_vanishes_before_it_is_drawn_stops_no_other(capsys):
    class Deleting(BlobFinder):
        def stream(self, sources):
            results = list(super().stream(sources))
            (IN / "a.png").unlink()
            return results

    for name in "abcd":
        write_image(IN / f"{name}.png", bars())
    assert predict_to_folder(Deleting(), IN, OUT)[1:] == (4, 1)
    assert "a.png" in capsys.readouterr().err and len(list_images(OUT / "drawn")) == 3


def test_a_large_scenes_picture_is_shrunk_with_its_boxes(monkeypatch):
    monkeypatch.setattr(pictures, "_MAX_VALUES", 100_000)
    monkeypatch.setattr(pictures, "_SCENE_SIDE", 400)
    write_image("scene.png", bars(1, (800, 600)))
    predict_to_folder(BlobFinder(), Path("scene.png"), OUT)
    drawn, box = read_image(OUT / "drawn/scene.png.jpg"), records()[0]["detections"][0]["box"]
    rows, columns = np.nonzero(np.ptp(drawn, axis=2) > 100)  # the only colour is the box's
    assert drawn.shape == (300, 400, 3)
    np.testing.assert_allclose([columns.max(), rows.max()], np.divide(box[2:], 2), atol=3)


def test_files_that_are_not_read_are_named(capsys):
    write_image(IN / "a.png", bars())
    unread = ["clip.MP4", "moving.gif", "phone.heic", "slide.czi", "IM0001"]
    for name in (*unread, "a.txt", "a.xml"):
        (IN / name).write_bytes(b"0")
    assert predict_to_folder(BlobFinder(), IN, OUT).done == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in unread) and "a.txt" not in errors and "a.xml" not in errors


@pytest.mark.parametrize("name", ["predictions.json", "counts.csv", "drawn/a.jpg", "yolo/labels/train/a.txt"])
def test_nothing_in_the_output_folder_is_replaced(name):
    write_image(IN / "a.jpg", bars())
    (IN / name).parent.mkdir(parents=True, exist_ok=True)
    (IN / name).write_text("mine")
    before = contents(IN)
    with pytest.raises(UserError, match=f"already holds {name.split('/')[0]}"):
        predict_to_folder(BlobFinder(), IN, IN, formats=["yolo"])
    assert contents(IN) == before


def test_results_among_the_inputs_change_no_label_and_are_no_inputs():
    write_image(IN / "a.jpg", bars())
    for name in ("a.txt", "a.geojson", "data.yaml", "annotations.json"):
        (IN / name).write_text("mine")
    before = contents(IN)
    for out in (IN / "first", IN, OUT):
        assert predict_to_folder(BlobFinder(), IN, out, formats=list(FORMATS))[1:] == (1, 0)
    assert before.items() < contents(IN).items()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing", {}, "no such file"),
        ("empty", {}, "holds no images"),
        ("text.png", {}, "text.png"),
        ("text.mp4", {}, "not a readable video"),
        ("film.avi", {"projection": "max"}, "is a video"),
        ("a.png", {"projection": "median"}, "max or mean"),
        ("a.png", {"formats": ["voc"]}, "no format 'voc'"),
    ],
)
def test_a_refused_request_leaves_no_folder(source, options, message):
    Path("empty").mkdir()
    write_image("a.png", bars())
    write_video("film.avi", 1)
    for name in ("text.png", "text.mp4"):
        Path(name).write_text("text")
    with pytest.raises(UserError, match=message):
        predict_to_folder(BlobFinder(), Path(source), None, **options)
    assert not Path("predictions").exists()


def test_a_classifier_refuses_label_formats(scenes):
    with pytest.raises(UserError, match="classifier"):
        predict_to_folder(r2mm.Classifier("r2net_n.mnist", "cpu"), scenes / "test", OUT, formats=["coco"])


@pytest.mark.parametrize(("name", "codec"), [("film.avi", "MJPG"), ("film.mkv", "mp4v"), ("film.mp4", "mp4v")])
def test_a_whole_video_gives_every_frame(name, codec):
    assert predict_to_folder(BlobFinder(), write_video(name, codec=codec), OUT, formats=["yolo"])[1:] == (12, 0)
    assert [len(record["detections"]) for record in records()] == [0, 1, 2, 3] * 3
    assert len((OUT / "yolo/labels/train/frame_000007.txt").read_text().splitlines()) == 3
    assert len(BlobFinder().find(OUT / "yolo/images/train/frame_000007.jpg")) == 3


@pytest.mark.parametrize(
    ("name", "codec", "damage"),
    [("film.avi", "MJPG", "cut"), ("film.mkv", "mp4v", "cut"), ("film.mov", "jpeg", "hole")],
)
def test_a_video_with_missing_frames_is_named(name, codec, damage, capsys):
    data = write_video(name, 40, codec=codec).read_bytes()
    half, tenth = len(data) // 2, len(data) // 10
    Path(name).write_bytes(data[:half] + (bytes(tenth) + data[half + tenth :] if damage == "hole" else b""))
    _, done, failed = predict_to_folder(BlobFinder(), Path(name), OUT)
    assert 0 < done < 40 and failed == 1 and f"{name}: the video is cut short or damaged" in capsys.readouterr().err
    assert f"{done} of its 40" in records()[-1]["error"] and len(read_video(OUT / "drawn/film.drawn.mp4")[0]) == done


@pytest.mark.parametrize(("rate", "size"), [(211.222, (96, 64)), (29.97, (97, 65)), (1200, (97, 64))])
def test_the_drawn_video_keeps_any_rate_and_size(rate, size):
    backend = cv2.CAP_OPENCV_MJPEG if size[0] % 2 else cv2.CAP_FFMPEG  # FFmpeg's writer would crop the input
    source = write_video("film.avi", 4, rate, backend=backend, size=size)
    assert predict_to_folder(BlobFinder(), source, OUT)[1:] == (4, 0)
    frames, drawn_rate = read_video(OUT / "drawn/film.drawn.mp4")
    assert len(frames) == 4 and drawn_rate == pytest.approx(rate, rel=2e-3)
    assert frames[0].shape[1::-1] == tuple(side + side % 2 for side in size)


@pytest.mark.parametrize("formats", [[], *([name] for name in FORMATS)], ids=str)
def test_a_full_disk_is_named_and_leaves_whole_files(formats, capsys):
    for index in range(20):
        write_image(IN / f"{index:02}.png", bars(4))
    with files_of_at_most(3000):
        _, done, failed = predict_to_folder(BlobFinder(), IN, OUT, pictures=False, formats=formats)
    assert 0 < done < 20 and failed and "cannot be written: File too large" in capsys.readouterr().err
    assert len(records()) == len(counts()) - 1 == done
    assert all(json.loads(path.read_text()) for path in OUT.rglob("*.*json"))


@pytest.mark.parametrize("source", ["noise.png", "film.avi"])
def test_a_picture_or_video_that_does_not_fit_on_the_disk_is_named(source, capsys):
    write_image("noise.png", np.random.default_rng(0).integers(0, 128, (300, 300, 3), np.uint8))
    write_video("film.avi")
    with files_of_at_most(8000):
        assert predict_to_folder(BlobFinder(), Path(source), OUT).failed == 1
    assert str(OUT / "drawn" / Path(source).stem) in capsys.readouterr().err
    assert "detections" in records()[0] and not contents(OUT / "drawn")


def test_ctrl_c_leaves_the_same_images_in_every_file(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    for index in range(6):
        write_image(IN / f"{index}.png", bars(2))
    add = tables.Tables.add

    def add_with_ctrl_c(self, item, result):
        if item.name == "2.png":
            signal.raise_signal(signal.SIGINT)
        add(self, item, result)

    monkeypatch.setattr(tables.Tables, "add", add_with_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        predict_to_folder(BlobFinder(), IN, OUT, formats=list(FORMATS))
    coco, tasks = (json.loads((OUT / name).read_text()) for name in ("coco/annotations.json", "labelstudio/tasks.json"))
    assert len(records()) == len(counts()) - 1 == len(coco["images"]) == len(tasks) == 3
    assert len(coco["annotations"]) == 6 and len(list(OUT.glob("geojson/*.geojson"))) == 3


def test_memory_does_not_grow_with_the_images(monkeypatch):
    monkeypatch.setattr(pictures, "cores", lambda: 1)
    image, peaks = bars(0, (400, 300)), []
    for count in (8, 40):
        for index in range(count):
            write_image(IN / f"{index}.jpg", image)
        tracemalloc.start()
        predict_to_folder(BlobFinder(), IN, None, formats=list(FORMATS))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 5 * image.nbytes
