"""Run a study, or continue it, and write its table and plot: ``python -m benchmarks.study bccd --data DIR``."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import r2mm
from benchmarks.jobs import RESULT, add_flags, prepare_data, run_all, run_folder
from benchmarks.studies import MODELS, STUDIES, Study
from benchmarks.timing import interleaved
from r2mm.text import table

OUT = "work_dirs/studies"


def run_one(study: Study, model: str, seed: int, args: argparse.Namespace) -> None:
    """Train, and score the last checkpoint on the test split."""
    from r2mm.evaluation.analysis.costs import costs
    from r2mm.evaluation.analysis.curves import read_history
    from r2mm.inference.loading import load_network
    from r2mm.openmmlab.configs import load_config

    folder, changes = run_folder(args.out, model, seed), MODELS[model]
    if isinstance(changes, str):
        from benchmarks.peer import run_peer, use_ultralytics

        use_ultralytics(args.peers)
        cfg = load_config(study.config, study.options | args.cfg_options)
        schedule = (cfg.input_size, cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size)
        result = run_peer(changes, args.data, folder, *schedule, seed)
    else:
        options = study.options | changes | {"randomness.seed": seed} | args.cfg_options
        r2mm.train(study.config, args.data, folder, resume=True, cfg_options=options)
        card, network = load_network(folder / "last.pth")
        _, parameters, flops = costs(network, card.input.bands.channels, card.input.size)["total"]
        result = r2mm.test(folder / "last.pth", data=args.data, rotations=card.task == "detect", half=False)
        result |= dict(seconds=read_history(folder)[-1]["seconds"], parameters=parameters, flops=flops)
    (folder / RESULT).write_text(json.dumps(result, indent=1))


def estimate(study: Study, args: argparse.Namespace) -> None:
    """Each of our models' training time, from a few whole steps that they take in turns."""
    from r2mm.workflows.training import build_runner

    steps, counts = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in (model for model in study.seeds if not isinstance(MODELS[model], str)):
            options = study.options | MODELS[model] | {"log_level": "ERROR"} | args.cfg_options
            runner = build_runner(study.config, args.data, run_folder(Path(scratch), model, 0), options=options)
            counts[model], batch = runner.max_iters, next(iter(runner.train_dataloader))
            runner.load_or_resume()  # turns CUDA graphs on
            steps[model] = partial(runner.model.train_step, batch, runner.build_optim_wrapper(runner.optim_wrapper))
        seconds = interleaved(steps, 3, warm_up=2)
    rows = [
        [model, counts[model], f"{step:.3f}", f"{counts[model] * step / 60:.0f}"] for model, step in seconds.items()
    ]
    print(table([["model", "steps", "a step (s)", "training (min)"], *rows]))


def figures(result: dict) -> dict[str, float]:
    if "top1" in result:
        return {"error %": 100 * (1 - result["top1"])}
    turned = {degrees: scores["AP"] for degrees, scores in result["rotations"].items()}
    quarters = np.mean([turned[degrees] for degrees in ("90", "180", "270")])
    return {"AP": result["AP"], "AP50": result["AP50"], "AP at 90°, 180°, 270°": quarters, "AP at 45°": turned["45"]}


def report(study: Study, out: Path) -> None:
    """The mean and range over seeds, from the runs' own results."""
    from matplotlib.figure import Figure

    runs = {model: [run_folder(out, model, seed) / RESULT for seed in range(n)] for model, n in study.seeds.items()}
    results = {model: [json.loads(p.read_text()) for p in paths if p.exists()] for model, paths in runs.items()}
    if not (results := {model: found for model, found in results.items() if found}):
        return
    keys = list(figures(next(iter(results.values()))[0]))
    values = {model: np.array([list(figures(r).values()) for r in found]).T for model, found in results.items()}
    rows = [["model", "seeds", *keys, "parameters", "GFLOPs", "training (s)"]]
    for model, found in results.items():
        cells = [
            f"{v.mean():.3f}" + (f" ({v.min():.3f} to {v.max():.3f})" if len(v) > 1 else "") for v in values[model]
        ]
        flops = f"{found[0]['flops'] / 1e9:.2f}"
        seconds = np.mean([result["seconds"] for result in found])
        rows.append([model, len(found), *cells, f"{found[0]['parameters'] / 1e6:.2f}M", flops, f"{seconds:.0f}"])
    print(table(rows))
    (out / "table.md").write_text(table(rows) + "\n", encoding="utf-8")

    figure = Figure(figsize=(1.5 + 2.6 * len(keys), 1 + 0.35 * len(results)), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(keys), sharey=True, squeeze=False)[0]):
        for model, seeds in values.items():
            axes.plot(seeds[index], [model] * seeds.shape[1], "o-", alpha=0.7)
        axes.set(title=keys[index], ylim=(len(results) - 0.5, -0.5))
        axes.locator_params("x", nbins=4)
        axes.grid(alpha=0.3)
    figure.savefig(out / "plot.png", dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, STUDIES, OUT)
    parser.add_argument("--estimate", action="store_true", help="train nothing, but time a few steps of each model")
    args = parser.parse_args()
    study, args.out = STUDIES[args.name], args.out or Path(OUT) / args.name
    prepare_data(args, study.prepare)
    if args.estimate:
        estimate(study, args)
        return 0
    if args.one:
        run_one(study, args.one[0], int(args.one[1]), args)
        return 0
    models = [model for model in study.seeds if args.peers or not isinstance(MODELS[model], str)]
    status = run_all("benchmarks.study", [(model, s) for model in models for s in range(study.seeds[model])], args)
    report(study, args.out)
    return status


if __name__ == "__main__":
    sys.exit(main())
