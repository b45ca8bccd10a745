"""AP against training time, for ours and its peers: ``python -m benchmarks.race hit_uav --data DIR --peers PEERS``.

Each run has one thread and the same CPU seconds, without start-up or validation. It continues where it stopped.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np
from mmengine.hooks import Hook

import r2mm
from benchmarks import study_data
from benchmarks.jobs import RESULT, add_flags, prepare_data, run_all, run_folder
from benchmarks.studies import PIPELINE, YOLOV8
from r2mm.text import table

OURS, OUT, BATCH, QUARTERS = "sbdet_t_exact", "work_dirs/races", 8, (1, 2, 4)
WARM_UP, MOST_STEPS = 0.05, 50_000  # a share of the time; in an epoch
_OUR_OPTIMISER = {"optim_wrapper.optimizer": dict(_delete_=True, type="MuonAdamW", lr=0.003, weight_decay=0.05)}
_LIKE_OURS = {f"{PIPELINE}.1.gains": (0.015, 0.4, 0.3), f"{PIPELINE}.2.turns": True}
# A config with its options and its share of the time, or one of Ultralytics' models with its settings.
MODELS: dict[str, tuple] = {
    OURS: (OURS, {}, 1),
    f"{OURS} in half the time": (OURS, {}, 0.5),
    "YOLOv8-n with turns": ("sbdet_n", YOLOV8 | _LIKE_OURS, 1),
    "pretrained MobileNetV4": ("sbdet_mobilenetv4", _LIKE_OURS, 1),
    "pretrained MobileNetV4 with Muon": ("sbdet_mobilenetv4", _LIKE_OURS | _OUR_OPTIMISER, 1),
    "YOLO26-n": ("yolo26n", dict(imgsz=320)),
    "YOLO26n-obb, turned": ("yolo26n", dict(imgsz=320, mosaic=0.0, degrees=180.0, scale=0.25)),
    "YOLO26n-obb, mosaic": ("yolo26n", dict(imgsz=320, flipud=0.5, close_mosaic=3)),
}
UPRIGHT, ORIENTED = list(MODELS)[:6], [OURS, *list(MODELS)[6:]]
DATA = {"bccd": None, "hit_uav": study_data.hit_uav_frames, "dsb": study_data.dsb_splits, "hrsc": None}


class Stopwatch(Hook):
    """Runs the recipe's schedule by CPU time, in four epochs. Their seconds go to a file, for a resumed run."""

    priority = "LOW"

    def __init__(self, path: Path, budget: float) -> None:
        self.path, self.budget, self.seconds = path, budget, json.loads(path.read_text()) if path.exists() else []

    def _spent(self, runner) -> float:
        return sum(self.seconds[: runner.epoch]) + time.process_time() - self.start

    def before_train_epoch(self, runner) -> None:
        loop, loader, self.start = runner.train_loop, runner.train_dataloader, time.process_time()

        def batches() -> Iterator:
            loop.dataloader = loader  # the loop now holds this generator, and other hooks need the loader
            yield from takewhile(lambda _: self._spent(runner) < self.budget * (runner.epoch + 1) / 4, loader)

        loop.dataloader = batches()

    def before_train_iter(self, runner, *_, **__) -> None:
        share = self._spent(runner) / self.budget
        factor = np.interp(share, [0, WARM_UP], [0.01, 1]) * np.interp(share, [0, 1], [1, 0.01])
        for group in runner.optim_wrapper.param_groups:
            group["lr"] = float(factor) * runner.cfg.optim_wrapper.optimizer.lr

    def after_train_epoch(self, runner) -> None:
        self.seconds[runner.epoch :] = [time.process_time() - self.start]
        self.path.write_text(json.dumps(self.seconds))


def _train_ours(config: str, options: dict, data: Path, folder: Path, seconds: float) -> dict[str, float]:
    from r2mm.workflows.training import build_runner

    options = options | {"train_cfg.max_epochs": 4, "train_dataloader.batch_size": BATCH, "param_scheduler": []}
    options |= {"train_dataloader.dataset.tiling": dict(crops=BATCH * MOST_STEPS)}
    options |= dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
    options |= {"default_hooks.checkpoint": dict(max_keep_ckpts=4)}
    runner = build_runner(config, data, folder, True, options=options, device="cpu")
    runner.register_hook(watch := Stopwatch(folder / "seconds.json", seconds))
    runner.train()
    return {f"epoch_{quarter}.pth": sum(watch.seconds[:quarter]) for quarter in QUARTERS}


def run_one(model: str, seed: int, args: argparse.Namespace) -> None:
    from benchmarks.peer import PeerDetector, train_peer_for, use_ultralytics
    from r2mm.data.read import read_dataset
    from r2mm.evaluation.evaluator import evaluate_detector
    from r2mm.machine import keep_freed_memory

    keep_freed_memory()
    (name, options, *share), data = MODELS[model], read_dataset(args.data)
    folder = run_folder(args.out, model, seed)
    if share:
        options = options | {"randomness.seed": seed} | args.cfg_options
        saved = _train_ours(name, options, args.data, folder, args.seconds * share[0])
        saved = saved if share == [1] and not seed else dict([saved.popitem()])
    else:
        use_ultralytics(args.peers)
        marks = [args.seconds * quarter / 4 for quarter in QUARTERS]
        saved = train_peer_for(name, data, folder, marks, batch=BATCH, seed=seed, **options)
    points, split = [], args.split or ("test" if "test" in data.splits else "val")
    for file, seconds in saved.items():
        detector = r2mm.Detector(folder / file, "cpu") if share else PeerDetector(folder / file, data, options["imgsz"])
        scores = evaluate_detector(detector, data.split(split), "").metrics
        points.append(dict(seconds=seconds, split=split, **{key: scores[key] for key in ("AP", "AP50", "AP75")}))
    (folder / RESULT).write_text(json.dumps(dict(model=model, seed=seed, points=points), indent=1))


def report(out: Path, title: str) -> None:
    from matplotlib.figure import Figure

    results = [json.loads(path.read_text()) for path in sorted(out.glob(f"*/{RESULT}"))]
    figure = Figure(figsize=(5.2, 4), layout="constrained")
    axes, rows = figure.subplots(), [["model", "seeds", "CPU seconds", "AP", "AP50"]]
    for index, model in enumerate(MODELS):
        if not (runs := [result["points"] for result in results if result["model"] == model]):
            continue
        for seed, points in enumerate(runs):
            times, scores = ([point[key] for point in points] for key in ("seconds", "AP"))
            axes.plot(times, scores, "o-", color=f"C{index}", label=None if seed else model)
        seconds, ap, ap50 = np.array([[points[-1][key] for key in ("seconds", "AP", "AP50")] for points in runs]).T
        spread = f" ({ap.min():.3f} to {ap.max():.3f})" if len(runs) > 1 else ""
        rows.append([model, len(runs), f"{seconds.mean():.0f}", f"{ap.mean():.3f}{spread}", f"{ap50.mean():.3f}"])
    axes.set(title=title, xlabel="training, in seconds of one core", ylabel="AP", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    figure.savefig(out / "plot.png", dpi=100)
    (out / "table.md").write_text(table(rows) + "\n", encoding="utf-8")
    print(table(rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, DATA, OUT)
    parser.add_argument("--seconds", type=float, default=480, help="for each run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=1, help="for ours")
    parser.add_argument("--split", help="to score on (default: test, or else val); choose settings on val")
    parser.add_argument("--models", nargs="+", choices=MODELS, metavar="MODEL", help=f"of: {'; '.join(MODELS)}")
    args = parser.parse_args()
    args.out = args.out or Path(OUT) / args.name
    prepare_data(args, DATA[args.name])
    if args.one:
        run_one(args.one[0], int(args.one[1]), args)
        return 0
    models = args.models or (ORIENTED if args.name == "hrsc" else UPRIGHT)
    models = [model for model in models if args.peers or len(MODELS[model]) == 3]
    runs = [(model, seed) for model in models for seed in range(args.seeds if model == OURS else 1)]
    status = run_all("benchmarks.race", runs, args, OMP_NUM_THREADS="1")
    report(args.out, args.name)
    return status


if __name__ == "__main__":
    sys.exit(main())
