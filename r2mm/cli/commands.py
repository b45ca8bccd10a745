"""From parsed arguments to the functions that do the work. Each docstring is its command's help."""

import gc
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from r2mm.errors import UserError
from r2mm.folders import new_folder


@contextmanager
def _lasting_imports() -> Iterator[None]:
    """Searching torch's objects for garbage, as they are made and at exit, is a third of a short command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _options(args: Namespace) -> dict[str, Any]:
    if not args.cfg_options:
        return {}
    from mmengine import DictAction

    if malformed := [option for option in args.cfg_options if "=" not in option]:
        raise UserError(f"--cfg-options takes KEY=VALUE, not {malformed[0]!r}")
    pairs = (option.split("=", 1) for option in args.cfg_options)
    return {key: DictAction._parse_iterable(value) for key, value in pairs}


def demo(args: Namespace) -> None:
    """Train SBDet-n on generated scenes, score it and draw its detections."""
    with _lasting_imports():
        from r2mm.training.demo import demo

    demo(args.work_dir, args.device, _options(args))


def train(args: Namespace) -> None:
    """Train a detector or a classifier."""
    with _lasting_imports():
        from r2mm.training.train import train

    options = _options(args) | ({"load_from": args.load_from} if args.load_from else {})
    resume = args.resume == "auto" or args.resume  # mmdet's spelling
    train(args.config, args.data, args.work_dir, resume, args.amp, options, args.device, args.launcher)


def test(args: Namespace) -> None:
    """Score a model on a split, and write metrics.json."""
    with _lasting_imports():
        from r2mm.evaluation.testing import run_test

    names = ("config", "data", "split", "work_dir", "rotations", "device", "runtime", "half", "launcher")
    run_test(args.checkpoint, options=_options(args), **{name: vars(args)[name] for name in names})


def predict(args: Namespace) -> int:
    """Write JSON, counts and drawn images for an image, a folder or a video."""
    if not args.input.exists():
        raise UserError(f"{args.input}: no such file or folder")
    with _lasting_imports():
        from r2mm.inference.predict import predict_to_folder
        from r2mm.inference.predictors import Detector, open_predictor

    predictor = open_predictor(args.checkpoint, args.device, args.runtime, args.half)
    if isinstance(predictor, Detector):
        predictor.min_score = args.min_score
    out = args.out or new_folder(Path("predictions"))
    done, failed = predict_to_folder(predictor, args.input, out, not args.no_draw)
    print(f"results for {done} images are in {out}" + (f"; {failed} could not be read" if failed else ""))
    return int(failed > 0)


def export(args: Namespace) -> None:
    """Write ONNX, a torch.export program or safetensors, checked against PyTorch."""
    with _lasting_imports():
        from r2mm.inference.export import export, targets

    for target in targets(args.checkpoint, args.out, args.format):
        print(f"wrote {target}; it differs from PyTorch by {export(args.checkpoint, target):.1e} at most")


def data(args: Namespace) -> None:
    """Report a data set's splits, classes, box sizes and problems, and draw samples."""
    with _lasting_imports():
        from r2mm.data import download, read, report

    labelled = read.read_any(download.download(args.download, args.folder) if args.download else args.folder)
    summary = report.summarize(labelled)
    print(json.dumps(summary, indent=1)) if args.json else report.print_summary(summary)
    if args.out or not args.json:
        from r2mm.training.preview import draw_samples

        written = draw_samples(labelled, args.out)
        if not args.json:
            print(f"\ndrew {' and '.join(map(str, written))}")


def analyze(args: Namespace) -> None:
    """Report costs and equivariance, draw feature maps and heat maps, or plot runs' curves."""
    with _lasting_imports():
        from r2mm.evaluation.analysis.analyze import analyze

    analyze(args.models, args.image, args.size, args.out, _options(args))


def config(args: Namespace) -> None:
    """List the packaged configs, or write an editable, self-contained copy of one."""
    with _lasting_imports():
        from r2mm.openmmlab.configs import copy_config, list_configs

    print(f"wrote {copy_config(args.name, args.out)}" if args.name else list_configs())
