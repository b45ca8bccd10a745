"""`r2mm predict` on a large tiled GeoTIFF: its peak memory, and its speed against the bare network's.

Run: python -m benchmarks.scene MODEL IMAGES [--side 40000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
import torch

from r2mm import Detector
from r2mm.data.images import list_images, read_image
from r2mm.data.resizing import letterbox
from r2mm.machine import keep_freed_memory

PIECE, TIMED_TILES = 512, 8
# Half a metre a pixel, in UTM zone 33 north.
GEOTIFF_TAGS = [
    (33550, "d", 3, (0.5, 0.5, 0)),
    (33922, "d", 6, (0, 0, 0, 400_000, 5_000_000, 0)),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)),
]


def write_scene(path: Path, images: list[np.ndarray], side: int, compression: str) -> None:
    """Images side by side, over and over, so that the scene is as full of objects as they are."""
    pattern = np.hstack([image for image in images if image.shape == images[0].shape])
    steps = np.arange(PIECE)
    pieces = (
        pattern.take(top + steps, 0, mode="wrap").take(left + steps, 1, mode="wrap")
        for top in range(0, side, PIECE)
        for left in range(0, side, PIECE)
    )
    layout = dict(shape=(side, side, 3), dtype="uint8", tile=(PIECE, PIECE), photometric="rgb", bigtiff=True)
    tifffile.imwrite(path, pieces, **layout, compression=compression, extratags=GEOTIFF_TAGS)


def predict(model: str, image: Path, flags: list[str]) -> tuple[np.ndarray, float, dict]:
    """Wall and CPU seconds, the peak in GB, and the result."""
    out, start = image.with_suffix(""), time.perf_counter()
    command = [sys.executable, "-m", "r2mm", "predict", model, str(image), "--out", str(out), "--device", "cpu", *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    seconds = np.array([time.perf_counter() - start, usage.ru_utime + usage.ru_stime])
    return seconds, usage.ru_maxrss / 1e6, json.loads((out / "predictions.json").read_text(encoding="utf-8"))[0]


def bare_seconds(detector: Detector, scene: Path, scale: float) -> np.ndarray:
    """Wall and CPU seconds of the fused network alone on all the scene's tiles, from the median of a few."""
    view = detector.view(scene)
    grid, times = detector.tiling(view, scale)[0], []
    canvas = letterbox(view.read(tuple(grid[0])), scale, detector.card.exact)[0]
    count = max(detector.batch_pixels // canvas[..., 0].size, 1)
    batch = torch.from_numpy(np.stack([canvas] * count)).permute(0, 3, 1, 2) / 255
    with torch.inference_mode():
        for _ in range(1 + TIMED_TILES):
            start = np.array([time.perf_counter(), time.process_time()])
            detector.run.network(batch)
            times.append(np.array([time.perf_counter(), time.process_time()]) - start)
    return np.median(times[1:], 0) * len(grid) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path, help="a folder of images like those that the model was trained on")
    parser.add_argument("--side", type=int, nargs="+", default=[10_000, 40_000])
    parser.add_argument("--compression", default="jpeg", help="one of tifffile's")
    args, flags = parser.parse_known_args()  # the others are for `r2mm predict`
    keep_freed_memory()
    detector, images = Detector(args.model, "cpu"), [read_image(path) for path in list_images(args.images)[:8]]
    columns = ["side", "scale", "objects", "peak, GB", "clock", "command, s", "of it start-up", "bare network, s"]
    print("|", *(f"{name} |" for name in [*columns, "Mpx/s", "of the bare network's", "without start-up"]))
    print("| --- " * 11 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for side in args.side:
            write_scene(small := Path(folder, f"small{side}.tif"), images, max(images[0].shape), args.compression)
            write_scene(scene := Path(folder, f"{side}.tif"), images, side, args.compression)
            start_up = predict(args.model, small, flags)[0]
            seconds, peak, result = predict(args.model, scene, flags)
            bare = bare_seconds(detector, scene, result["scale"])
            for clock, whole, start, network in zip(("wall", "CPU"), seconds, start_up, bare, strict=True):
                facts = f"{side:,} | {result['scale']} | {len(result['detections']):,} | {peak:.2f} | {clock}"
                times = f"{whole:.1f} | {start:.1f} | {network:.1f} | {side**2 / whole / 1e6:.1f}"
                print(f"| {facts} | {times} | {network / whole:.2f} | {network / (whole - start):.2f} |", flush=True)


if __name__ == "__main__":
    main()
