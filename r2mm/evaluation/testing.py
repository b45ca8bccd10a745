"""``r2mm test``: score a checkpoint or an export on a split, and write ``metrics.json``."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from r2mm.checkpoints.files import digest, locate, write_atomically
from r2mm.data.classification import read_classified
from r2mm.data.read import read_dataset
from r2mm.errors import UserError
from r2mm.evaluation.evaluator import evaluate_classifier, evaluate_detector
from r2mm.inference.predictors import Detector, open_predictor
from r2mm.text import printable, table


def _chosen_split(data: Any, name: str | None, default: str, held_out: str | None) -> tuple[str, Any]:
    """On the run's own data, ``val`` is what it held out. Other data is scored as it is found."""
    with suppress(UserError):  # too little to divide, so no run was made on it
        if held_out and digest((divided := data.for_training()).held_out) == held_out:
            data = divided
    name = name or next(n for n in (default, "test", "val", *data.splits) if len(data.splits.get(n, ())))
    return name, data.split(name)


def summary(metrics: Mapping[str, Any]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.4f}" if isinstance(value, float) else "-" if value is None else str(value)

    scalars = {key: value for key, value in metrics.items() if not isinstance(value, dict) and value is not None}
    tables = [table([["metric", "value"], *([key, cell(value)] for key, value in scalars.items())])]
    if per_class := metrics.get("AP_per_class"):
        rows = ([name, cell(ap), cell(metrics["AP50_per_class"][name])] for name, ap in per_class.items())
        tables.insert(0, table([["class", "AP", "AP50"], *rows]))
    if turned := metrics.get("rotations"):
        keys = list(turned["0"])
        rows = ([f"{degrees}°", *(cell(entry.get(key)) for key in keys)] for degrees, entry in turned.items())
        tables.append(table([["turn", *keys], *rows]))
    return "\n\n".join(tables)


def run_test(
    checkpoint: str | Path,
    config: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    work_dir: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    rotations: bool = False,
    device: str | None = None,
    runtime: str | None = None,
    half: bool | None = None,
    launcher: str = "none",
) -> dict[str, Any]:
    """Score through ``Detector`` or ``Classifier``, unless the config has mmdet's own data set or masks."""
    path = locate(checkpoint)
    folder = Path(work_dir or (path.parent if Path(checkpoint).is_file() else Path("work_dirs") / path.stem))
    card, metrics, dataset = None, None, {}  # type: ignore[var-annotated]
    if config or options or launcher != "none":
        from r2mm.evaluation.configured import configured_test  # a checkpoint alone needs no OpenMMLab package

        card, dataset, metrics = configured_test(path, config, data, split, folder, options or {}, device, launcher)
    if metrics is None:
        if not (root := data or dataset.get("data_root")):
            raise UserError("give the data to score on: --data DIR")
        predictor = open_predictor(path, device, runtime, half, card)
        read = read_dataset if isinstance(predictor, Detector) else read_classified
        labelled = read(root).with_classes(predictor.classes)
        for problem in labelled.problems:
            print(f"data: {printable(problem)}", file=sys.stderr)
        split, chosen = _chosen_split(labelled, split, dataset.get("split", "test"), predictor.card.held_out)
        if count := dataset.get("indices"):
            chosen = labelled.take(chosen, list(range(min(count, len(chosen)))))
        if not len(chosen):
            raise UserError(f"the {split} split of {root} has no images")
        if isinstance(predictor, Detector):
            metrics = evaluate_detector(predictor, chosen, labelled.layout, rotations)
        else:
            metrics = evaluate_classifier(predictor, chosen, rotations)
        metrics = {"data": str(root), "split": split, "images": len(chosen), **metrics}
    elif rotations:
        raise UserError("--rotations needs boxes in a labelled folder: give the checkpoint alone, with --data DIR")
    metrics = {"model": str(checkpoint), **metrics}
    if not dist.is_initialized() or dist.get_rank() == 0:
        text = json.dumps(metrics, indent=1)
        print(summary(metrics))
        write_atomically(folder / "metrics.json", lambda target: target.write_text(text))
        print(f"\nwrote {folder / 'metrics.json'}")
    return metrics
