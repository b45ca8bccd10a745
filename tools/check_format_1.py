"""Check that what the last commit of format 1 wrote still opens, predicts the same, and resumes.

    python tools/check_format_1.py [CASE ...]

It needs the repository's history. That commit's code makes a tiny run of each case, in a process of its own.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import cv2
import numpy as np

COMMIT, ROOT = "eb1bcec", Path(__file__).resolve().parents[1]
BRIEFLY = "--device cpu --cfg-options train_cfg.max_epochs=2 train_cfg.val_interval=1 train_dataloader.num_workers=0"
CELLS = "--load-from sbdet_n_exact_bccd"
# What follows `r2mm train`, further options, and the exports
CASES = {
    "classifier": ("r2net_n --data classes", "input_size=32", ("onnx", "safetensors")),
    "whole": (f"sbdet_n_exact --data cells {CELLS}", "", ("onnx", "safetensors")),
    "tiled": (f"tiled.py --data cells {CELLS}", "", ("onnx", "safetensors")),
    "12-bit": (f"sbdet_n_exact --data deep {CELLS}", "", ("safetensors",)),
    "copied": (f"copied.py --data cells {CELLS}", "", ()),
    "stock": ("retinanet_r2net_n_bccd --data cells", "train_dataloader.batch_size=2", ()),
}
LEAST_SCORE, SAME_BOX, SAME_SCORE = 0.005, 0.05, 1e-4
DEEP_SLACK = 100  # times those: format 1 rounded deep images to 8 bits


def write_data(old: Path) -> None:
    """Folders with no splits, of discs that the shipped weights take for blood cells."""
    rng = np.random.default_rng(0)
    for index in range(10):
        image, rows = np.full((128, 160, 3), (205, 210, 215), np.uint8), ""
        for x, y in np.add([(40, 35), (115, 45), (70, 95)], rng.integers(-6, 7, (3, 2))):
            radius = int(rng.integers(22, 27))
            cv2.circle(image, (int(x), int(y)), radius, (160, 150, 190), -1)
            cv2.circle(image, (int(x), int(y)), radius // 3, (180, 175, 200), -1)
            rows += f"1 {x / 160} {y / 128} {radius / 80} {radius / 64}\n"
        image = (cv2.blur(image, (3, 3)) + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)
        copies = {"cells": image, "deep": image * np.uint16(16), f"classes/{index % 2}": image // (1 + index % 2)}
        for folder, pixels in copies.items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"{folder}/{index}.png", pixels)
        for folder in map(Path, ("cells", "deep")):
            (folder / f"{index}.txt").write_text(rows)
            (folder / "classes.txt").write_text("Platelets\nRBC\nWBC\n")
    Path("configs").symlink_to(old / "configs")
    tiling = "input_size = 96\ntiling = dict(_delete_=True, scale=1.0, overlap=48)\n"
    Path("tiled.py").write_text(f"_base_ = 'configs/sbdet/sbdet_n_exact.py'\n{tiling}")


def command(text: str, status: int = 0) -> None:
    from r2mm.cli import main

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        result = main(text.split())
    assert result == status, f"r2mm {text}: {errors.getvalue()}"


def training(case: str) -> str:
    precision = "" if case == "stock" else "optim_wrapper.dtype=float32"  # that release chose bfloat16 on some CPUs
    return f"train {CASES[case][0]} {BRIEFLY} {CASES[case][1]} {precision}"


def predictions(case: str, run: Path) -> dict[str, list]:
    """For each file of the run, rows of a label, a score and any box."""
    import r2mm

    image, rows = f"{CASES[case][0].split()[2].replace('classes', 'classes/0')}/0.png", {}
    for name in ("best.pth", *(f"last.{suffix}" for suffix in ("pth", *CASES[case][2]))):
        if case == "classifier":
            (found,) = r2mm.Classifier(run / name, "cpu")(image)
        else:
            (found,) = r2mm.Detector(run / name, "cpu", min_score=LEAST_SCORE)(image)
        rows[name] = np.column_stack(
            [found.labels, found.scores, *getattr(found, "boxes", np.empty((2, 0))).T]
        ).tolist()
    return rows


def write_runs(cases: list[str]) -> None:
    """With the old code. Each run is interrupted in the second of its two epochs."""
    from mmengine.runner import EpochBasedTrainLoop

    def stopping(loop: EpochBasedTrainLoop, run_epoch=EpochBasedTrainLoop.run_epoch) -> None:
        if loop.epoch:
            raise KeyboardInterrupt
        run_epoch(loop)

    EpochBasedTrainLoop.run_epoch = stopping
    command("config sbdet_n_exact --out copied.py")
    for case in cases:
        earlier = set(Path().glob("work_dirs/*"))
        command(training(case), 130)
        (run,) = set(Path().glob("work_dirs/*")) - earlier
        if formats := CASES[case][2]:
            command(f"export {run}/last.pth --format {' '.join(formats)}")
        Path(f"{case}.json").write_text(json.dumps(dict(run=str(run), found=predictions(case, run))))


def check(case: str) -> str:
    import torch

    record = json.loads(Path(f"{case}.json").read_text())
    run, slack, worst = Path(record["run"]), DEEP_SLACK if case == "12-bit" else 1, np.zeros(2)
    assert torch.load(run / "last.pth", weights_only=True)["r2mm"]["format_version"] == 1
    for name, rows in predictions(case, run).items():
        # An object now has one class, so the old list may hold more.
        then, now = np.array(record["found"][name]), np.array(rows[:3])
        assert len(now) and abs(then[0, 1] - now[0, 1]) <= SAME_SCORE * slack, f"{run / name}: {now} against {then[:3]}"
        for row in now:
            gaps = np.abs(then[then[:, 0] == row[0]] - row)
            nearest = gaps[gaps.sum(1).argmin()]
            worst = np.maximum(worst, [nearest[1], nearest[2:].max(initial=0)])
    assert worst[0] <= SAME_SCORE * slack and worst[1] <= SAME_BOX * slack, f"{run}: they differ by {worst}"

    command(f"test {run}/config.py {run}/last.pth --device cpu --work-dir scores")
    assert json.loads(Path("scores/metrics.json").read_text())["images"] == len(
        (run / "held_out.txt").read_text().split()
    )
    moved = Path(shutil.copytree(run, f"moved/{case}"))
    command(f"train {moved}/config.py --resume --device cpu")
    command(f"{training(case)} --resume")
    one, other = (torch.load(folder / "last.pth", weights_only=True) for folder in (run, moved))
    assert one["meta"]["epoch"] == other["meta"]["epoch"] == 2
    assert [entry["epoch"] for entry in json.loads((run / "history.json").read_text())] == [1, 2]
    if case != "tiled":  # there the packaged recipe has changed: its crops have no mosaic
        torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
    return f"scores within {worst[0]:.1g} and boxes within {worst[1]:.1g} px; it resumes both ways"


def check_manual(old: Path) -> str:
    from mmdet.registry import MODELS
    from mmengine import init_default_scope

    from r2mm.cli import build_parser
    from r2mm.openmmlab.configs import load_config

    text = "\n".join(page.read_text(encoding="utf-8") for page in [old / "README.md", *old.glob("docs/*.md")])
    commands = re.findall(r"^r2mm ((?:demo|data|train|test|predict|export|analyze|config)\b.*)", text, re.MULTILINE)
    for line in commands:
        build_parser().parse_args(shlex.split(line, comments=True))
    names = [path.relative_to(old) for path in old.glob("configs/[!_]*/*.py")]
    examples = [one for one in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "_base_" in one]
    for name in names:
        load_config(name)
    init_default_scope("mmdet")
    for example in examples:
        Path("example.py").write_text(example)
        MODELS.build(load_config("example.py").model)
    return f"{len(commands)} commands parse, {len(names)} configs load, and {len(examples)} examples build"


def main(cases: list[str]) -> None:
    if unknown := set(cases) - {*CASES, "manual"}:
        sys.exit(f"there is no case {unknown.pop()}; there are {', '.join(CASES)} and manual")
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], check=True, stdout=subprocess.PIPE).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(old := Path(folder, "old"), filter="data")
        write_data(old)
        runs = [case for case in cases if case in CASES]
        subprocess.run(
            [sys.executable, ROOT / "tools/check_format_1.py", "--write", *runs],
            check=True,
            env=os.environ | {"PYTHONPATH": str(old)},
        )
        Path("configs").unlink()  # today's packaged ones take their place
        for case in runs:
            print(f"{case}: {check(case)}", flush=True)
        if "manual" in cases:
            print(f"manual: {check_manual(old)}")
        os.chdir(ROOT)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_runs(sys.argv[2:])
    else:
        main(sys.argv[1:] or [*CASES, "manual"])
