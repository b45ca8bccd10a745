"""What every run does around its steps: seeding, watching the loss, and curves."""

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

from r2mm.checkpoints.files import write_text
from r2mm.errors import UserError
from r2mm.evaluation.analysis.curves import HISTORY, plot_curves, read_history
from r2mm.openmmlab.sampler import sampler_of


@HOOKS.register_module()
class RepeatableHook(Hook):
    """Make each step depend on the seed and its number alone, so that a resume changes nothing."""

    priority = "HIGH"

    def before_train_epoch(self, runner: Any) -> None:
        steps = len(runner.train_dataloader)
        sampler_of(runner.train_dataloader).max_epochs = runner.max_iters / steps
        if hasattr(runner.train_loop, "run_epoch") and runner.cfg.optim_wrapper.get("accumulative_counts", 1) > 1:
            # Accumulation ends with the epoch, so that its checkpoint leaves no gradient behind.
            runner.optim_wrapper.initialize_count_status(runner.model, 0, steps)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        seed = int(np.random.SeedSequence([runner.seed, runner.iter, runner.rank]).generate_state(1)[0])
        np.random.seed(seed)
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
        self.started: Any = None  # until training has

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
        if self.started is not None:
            self._record(runner, runner.epoch or runner.iter / len(runner.train_dataloader), metrics or {})
            if is_main_process() and time.monotonic() - self.plotted > 60:
                self._plot(runner)

    def after_train(self, runner: Any) -> None:
        super().after_train(runner)
        if is_main_process() and any("loss" in entry for entry in self.history):
            self._plot(runner)

    def _plot(self, runner: Any) -> None:
        plot_curves([(runner.work_dir, self.history)], Path(runner.work_dir) / "curves.png")
        self.plotted = time.monotonic()

    def _record(self, runner: Any, epoch: float, metrics: dict) -> None:
        self._read(runner)
        if not self.history or self.history[-1]["iter"] != runner.iter:
            self.history.append({"epoch": epoch, "iter": runner.iter})
        losses = {key: float(np.mean(values)) for key, values in self.this_epoch.items()}
        scores = {key: value for key, value in metrics.items() if isinstance(value, float)}
        self.history[-1] |= {**losses, **scores, "seconds": time.monotonic() - self.started}
        self.this_epoch.clear()
        if is_main_process():
            write_text(Path(runner.work_dir) / HISTORY, json.dumps(self.history, indent=1))
