"""``r2mm demo``: generate scenes, train SBDet-n on them, score unseen ones and draw the results."""

from pathlib import Path
from typing import Any

from r2mm.data.drawing import contact_sheet
from r2mm.data.images import list_images, write_image
from r2mm.data.scenes import write_scenes
from r2mm.errors import UserError
from r2mm.evaluation.testing import run_test
from r2mm.folders import new_folder
from r2mm.inference.predict import draw
from r2mm.inference.predictors import Detector
from r2mm.training.run_folder import LAST
from r2mm.training.train import train


def demo(work_dir: Path | None = None, device: str | None = None, options: dict[str, Any] | None = None) -> None:
    folder = work_dir or new_folder(Path("work_dirs/demo"))
    if (folder / LAST).exists():
        raise UserError(f"{folder} holds an earlier run: choose another --work-dir")
    scenes = folder / "scenes"
    write_scenes(scenes, {"train": 400, "val": 32, "test": 100})
    train("sbdet_n_demo", scenes, folder, options=options, device=device)
    run_test(folder / LAST, data=scenes, device=device)
    detector, paths = Detector(folder / LAST, device), list_images(scenes / "test")[:12]
    pictures = [
        draw(detector.read(path), found, detector.classes) for path, found in zip(paths, detector(paths), strict=True)
    ]
    write_image(folder / "demo.jpg", contact_sheet(pictures, cell=320))
    print(f"Detections on unseen scenes are in {folder / 'demo.jpg'}. Next, try:")
    print(f"  r2mm predict {folder / LAST} {scenes / 'test'}")
