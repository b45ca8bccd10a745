"""COCO's protocol, as hotcoco computes it from plain arrays."""

import os
import pickle
import subprocess
import sys
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval

# One row for each box: `image` and `category` (from 1), `bbox` (xywh), and `obb` if it is oriented.
# Labels add `area` and `crowd`, and detections `score`.
Columns = dict[str, np.ndarray]

_FIRST_PROCESS = os.getpid()


def precision_table(
    sizes: list[tuple[int, int]], classes: int, truth: Columns, found: Columns, limit: int
) -> np.ndarray:
    """Precision by IoU, recall, class and size of object; -1 where there is no label."""
    if os.getpid() != _FIRST_PROCESS:  # a forked child would wait for ever on the threads of its parent's hotcoco
        return _in_new_process(sizes, classes, truth, found, limit)
    labels = COCO.from_arrays(
        [dict(id=i, width=width, height=height) for i, (width, height) in enumerate(sizes, 1)],
        [dict(id=i, name=str(i)) for i in range(1, classes + 1)],
        truth["image"],
        truth["category"],
        truth["bbox"],
        area=truth["area"],
        iscrowd=truth["crowd"].astype(int),
    )
    if "obb" in truth and "obb" in found:
        labels.update_anns([dict(id=i, obb=box) for i, box in enumerate(truth["obb"].tolist(), 1)])
        rows = zip(*(found[key].tolist() for key in ("image", "category", "obb", "score")), strict=True)
        results = [dict(image_id=image, category_id=label, obb=box, score=score) for image, label, box, score in rows]
        evaluation = COCOeval(labels, labels.load_res(results), "obb")
    else:
        table = np.column_stack([found[key] for key in ("image", "bbox", "score", "category")])
        evaluation = COCOeval(labels, labels.load_res(table), "bbox")
    evaluation.params.max_dets = [limit]
    evaluation.evaluate()
    evaluation.accumulate()
    return np.asarray((evaluation.eval or {})["precision"])[..., 0]


def _in_new_process(*arguments: Any) -> np.ndarray:
    # Not multiprocessing: the workers of a pool may not use it.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(arguments), env=environment))


def _serve() -> None:
    pickle.dump(precision_table(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
