"""``r2mm demo``: generate scenes, train the small exact detector on them, score unseen ones and draw the results."""

from pathlib import Path
from typing import Any

import numpy as np

from r2mm.data.drawing import contact_sheet
from r2mm.data.images import list_images, write_image
from r2mm.data.scenes import write_scenes
from r2mm.errors import UserError
from r2mm.folders import new_folder
from r2mm.inference.detector import Detector
from r2mm.training.run_folder import CONFIG, LAST
from r2mm.workflows.testing import test
from r2mm.workflows.training import train


def demo(work_dir: Path | None, boxes: str | None, cfg_options: dict[str, Any] | None, device: str | None) -> None:
    folder = work_dir or new_folder(Path("work_dirs/demo"))
    scenes = folder / "scenes"
    if scenes.exists() or (folder / LAST).exists() or (folder / CONFIG).exists():
        raise UserError(f"{folder} holds an earlier run: choose another --work-dir")
    write_scenes(scenes, {"train": 400, "val": 32, "test": 100}, oriented=boxes == "oriented")
    train("sbdet_t_exact_demo", scenes, folder, cfg_options=cfg_options, device=device)
    test(folder / LAST, scenes, device=device)
    unseen = list_images(scenes / "test")[:12]
    pictures = [found.plot(path) for path, found in zip(unseen, Detector(folder / LAST, device)(unseen), strict=True)]
    write_image(folder / "demo.jpg", contact_sheet(list(map(np.asarray, pictures)), cell=320))
    print(f"Detections on unseen scenes are in {folder / 'demo.jpg'}. Next, try:")
    print(f"  r2mm predict {folder / LAST} {scenes / 'test'}")
