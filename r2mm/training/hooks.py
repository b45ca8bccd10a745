"""What every run does around its steps: seeding, watching the loss, checkpoints and curves."""

import json
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import is_main_process
from mmengine.hooks import Hook, RuntimeInfoHook
from torch import Tensor

from r2mm.checkpoints.files import read_checkpoint, write_atomically
from r2mm.errors import UserError
from r2mm.evaluation.analysis.curves import HISTORY, plot_curves, read_history
from r2mm.openmmlab import ema  # noqa: F401  (EMAHook builds it by name)
from r2mm.training.run_folder import BEST, LAST


@HOOKS.register_module()
class RepeatableHook(Hook):
    """Make each step depend on the seed and its number alone, so that a resume changes nothing."""

    priority = "HIGH"

    def before_train_epoch(self, runner: Any) -> None:
        runner.train_dataloader.sampler.max_epochs = runner.max_epochs
        if hasattr(runner.optim_wrapper, "start_epoch"):
            runner.optim_wrapper.start_epoch(len(runner.train_dataloader))

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        seed = int(np.random.SeedSequence([runner.seed, runner.iter, runner.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


@HOOKS.register_module()
class HistoryHook(RuntimeInfoHook):
    """Read the losses every ``interval`` steps, as each reading waits for the device; keep their history."""

    def __init__(self, interval: int = 10) -> None:
        self.interval = interval
        self.unread: list[dict[str, Tensor]] = []
        self.this_epoch: dict[str, list[float]] = defaultdict(list)
        self.history: list[dict[str, float]] = []

    def before_train(self, runner: Any) -> None:
        super().before_train(runner)
        if runner.iter and (Path(runner.work_dir) / HISTORY).is_file():
            self.history = [entry for entry in read_history(Path(runner.work_dir)) if entry["iter"] <= runner.iter]
        self.started = self.plotted = time.monotonic()
        self.started -= self.history[-1]["seconds"] if self.history else 0

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.unread.append({key: value.detach() for key, value in outputs.items()})
        if self.every_n_inner_iters(batch_idx, self.interval) or self.end_of_epoch(runner.train_dataloader, batch_idx):
            self._read(runner)

    def _read(self, runner: Any) -> None:
        for key in self.unread[0] if self.unread else ():
            for value in torch.stack([outputs[key] for outputs in self.unread]).tolist():
                if key == "loss" and not math.isfinite(value):
                    raise UserError(
                        f"the loss is {value} by step {runner.iter + 1}; the checkpoints in {runner.work_dir} "
                        "keep the last good weights. Try a lower optim_wrapper.optimizer.lr"
                    )
                runner.message_hub.update_scalar(f"train/{key}", value)
                self.this_epoch[key].append(value)
        self.unread.clear()

    def after_train_epoch(self, runner: Any) -> None:
        self._record(runner, runner.epoch + 1, {})

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        super().after_val_epoch(runner, metrics)
        if self.history or self.this_epoch:
            self._record(runner, runner.epoch or runner.iter / len(runner.train_dataloader), metrics or {})
            if is_main_process() and time.monotonic() - self.plotted > 60:
                self._plot(runner)

    def after_train(self, runner: Any) -> None:
        super().after_train(runner)
        if is_main_process() and self.history:
            self._plot(runner)

    def _plot(self, runner: Any) -> None:
        plot_curves([(runner.work_dir, self.history)], Path(runner.work_dir) / "curves.png")
        self.plotted = time.monotonic()

    def _record(self, runner: Any, epoch: float, metrics: dict) -> None:
        if not self.history or self.history[-1]["iter"] != runner.iter:
            self.history.append({"epoch": epoch, "iter": runner.iter})
        losses = {key: float(np.mean(values)) for key, values in self.this_epoch.items()}
        scores = {key: value for key, value in metrics.items() if isinstance(value, float)}
        self.history[-1] |= {**losses, **scores, "seconds": time.monotonic() - self.started}
        self.this_epoch.clear()
        if is_main_process():
            text = json.dumps(self.history, indent=1)
            write_atomically(Path(runner.work_dir) / HISTORY, lambda path: path.write_text(text))


@HOOKS.register_module()
class LastAndBestHook(Hook):
    """Write ``last.pth`` every ``interval`` epochs or steps, and ``best.pth`` by the first validation score."""

    priority = "VERY_LOW"  # after EMAHook has put the trained weights back

    def __init__(self, interval: int = 1, by_epoch: bool = True) -> None:
        self.interval, self.by_epoch = interval, by_epoch
        self.best = -math.inf

    def before_train(self, runner: Any) -> None:
        if (Path(runner.work_dir) / BEST).is_file():
            self.best = read_checkpoint(Path(runner.work_dir) / BEST).get("meta", {}).get("score", -math.inf)
        if runner.iter >= runner.max_iters and runner.val_loop:  # it may have stopped in its last validation
            runner.val_loop.run()

    def after_train_epoch(self, runner: Any) -> None:
        if self.by_epoch and (self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)):
            runner.save_checkpoint(runner.work_dir, LAST)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not self.by_epoch and (self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)):
            runner.save_checkpoint(runner.work_dir, LAST, by_epoch=False)

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        if metrics and (score := float(next(iter(metrics.values())))) >= self.best:
            self.best = score
            meta = dict(epoch=runner.epoch, iter=runner.iter, score=score)
            runner.save_checkpoint(runner.work_dir, BEST, save_optimizer=False, meta=meta)

    def after_train(self, runner: Any) -> None:
        if self.best == -math.inf:  # nothing was validated
            meta = dict(epoch=runner.epoch, iter=runner.iter)
            runner.save_checkpoint(runner.work_dir, BEST, save_optimizer=False, meta=meta)
