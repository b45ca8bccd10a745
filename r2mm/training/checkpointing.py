"""When a run saves, and what is done first so that what it saves is right."""

import bisect
import math
from collections import deque
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import is_main_process
from mmengine.hooks import EMAHook, Hook
from mmengine.model import is_model_wrapper

from r2mm.checkpoints.files import read_checkpoint
from r2mm.errors import UserError
from r2mm.training.run_folder import BEST, LAST

SETTLED = 500  # steps, after which a norm's running statistics have forgotten their start
IMAGES_TO_VALIDATE, IMAGES_TO_SAVE = 96, 24


def _validates_after(runner: Any, done: int) -> bool:
    """``done`` counts what the loop does: epochs, or else steps."""
    loop = runner.train_loop
    interval = loop.dynamic_intervals[bisect.bisect(loop.dynamic_milestones, done + 1) - 1]
    return bool(runner.val_loop) and done >= loop.val_begin and (done % interval == 0 or done >= _total(runner))


def _total(runner: Any) -> int:
    return runner.max_epochs if hasattr(runner.train_loop, "run_epoch") else runner.max_iters


@HOOKS.register_module()
class LastAndBestHook(Hook):
    """Write ``last.pth`` every ``interval`` epochs or steps and at each validation, and ``best.pth`` by a score.

    Args:
        save_best: That score's name. By default the first.
        rule: Whether a ``'greater'`` or a ``'less'`` one is better.
        max_keep_ckpts: Also keep this many of the latest, as ``epoch_N.pth`` or ``iter_N.pth``; -1 keeps all.
    """

    priority = "VERY_LOW"  # after EMAHook has put the trained weights back

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        save_best: str | None = None,
        rule: str | None = None,
        max_keep_ckpts: int = 0,
    ) -> None:
        if rule not in (None, "greater", "less") or not isinstance(save_best, str | None):
            raise UserError("default_hooks.checkpoint takes one save_best, and a rule of 'greater' or 'less'")
        self.interval, self.by_epoch, self.kept = interval, by_epoch, max_keep_ckpts
        self.key = None if save_best == "auto" else save_best
        self.sign = -1 if rule == "less" or (not rule and "loss" in str(save_best)) else 1
        self.best: dict[str, Any] = {}  # best.pth's meta

    def is_due(self, runner: Any, done: int) -> bool:
        return (self.interval > 0 and done % self.interval == 0) or done >= _total(runner)

    def before_train(self, runner: Any) -> None:
        folder = Path(runner.work_dir)
        if not runner._resume and (folder / LAST).exists():  # mmdet's own train.py does not look
            raise UserError(f"{folder} holds an earlier run: choose another --work-dir")
        if (folder / BEST).is_file():
            self.best = read_checkpoint(folder / BEST).get("meta", {})
        if runner.iter:  # it may have stopped in a validation
            validates = _validates_after(runner, runner.epoch if self.by_epoch else runner.iter)
        elif validates := runner.val_loop and getattr(runner, "starts_skilled", False):
            self._save(runner, LAST, 0, 0)
        if validates:
            runner.val_loop.run()

    def after_train_epoch(self, runner: Any) -> None:
        if self.by_epoch:
            self._save_if_needed(runner, runner.epoch + 1, runner.iter)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not self.by_epoch:
            self._save_if_needed(runner, runner.epoch, runner.iter + 1)

    def _save(self, runner: Any, name: str, epochs: int, steps: int, **more: Any) -> None:
        meta = dict(epoch=epochs, iter=steps, **more)
        runner.save_checkpoint(runner.work_dir, name, save_optimizer=name != BEST, meta=meta, by_epoch=self.by_epoch)

    def _save_if_needed(self, runner: Any, epochs: int, steps: int) -> None:
        unit, done = ("epoch", epochs) if self.by_epoch else ("iter", steps)
        if self.is_due(runner, done) or _validates_after(runner, done):
            self._save(runner, LAST, epochs, steps)
        if self.kept and done and self.is_due(runner, done):
            self._save(runner, f"{unit}_{done}.pth", epochs, steps)
            if is_main_process() and self.kept > 0:
                oldest = (math.ceil(done / abs(self.interval or 1)) - self.kept) * self.interval
                (Path(runner.work_dir) / f"{unit}_{oldest}.pth").unlink(missing_ok=True)

    def _score(self, metrics: dict) -> tuple[str, float]:
        key = self.key or next(iter(metrics))
        key = "AP" if key not in metrics and key.endswith("bbox_mAP") else key  # ours stands in for CocoMetric's
        if not (names := [name for name in metrics if name == key or name.endswith(f"/{key}")]):
            raise UserError(f"save_best is {self.key!r}, but validation gives {', '.join(metrics)}")
        return names[0], float(metrics[names[0]])

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        if not metrics:
            return
        name, score = self._score(metrics)
        if self.sign * score >= self.sign * self.best.get("score", -self.sign * math.inf):
            self.best = dict(epoch=runner.epoch, iter=runner.iter, metric=name, score=score)
            self._save(runner, BEST, runner.epoch, runner.iter, metric=name, score=score)
        self._save_if_needed(runner, runner.epoch, runner.iter)  # again, with the thresholds that fit these weights

    def after_train(self, runner: Any) -> None:
        if "score" not in self.best:  # nothing was validated
            self._save(runner, BEST, runner.epoch, runner.iter)


@HOOKS.register_module()
class FreshNormsHook(Hook):
    """Early in a run, measure the norms' statistics on the latest batches before weights are validated or saved."""

    priority = "LOW"  # after EMAHook's step, and before the checkpoint

    def before_train(self, runner: Any) -> None:
        self.recent: deque = deque()
        self.saver = next(hook for hook in runner.hooks if isinstance(hook, LastAndBestHook))

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not batch_idx or runner.iter >= SETTLED:  # a resumed run has only its own epoch's batches
            self.recent.clear()
        if runner.iter < SETTLED:
            self.recent.append(data_batch)
            if (len(self.recent) - 1) * len(data_batch["inputs"]) >= IMAGES_TO_VALIDATE:
                self.recent.popleft()
            if not self.saver.by_epoch:
                self._refresh_if_needed(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Any) -> None:
        if self.saver.by_epoch and self.recent:
            self._refresh_if_needed(runner, runner.epoch + 1)

    def _refresh_if_needed(self, runner: Any, done: int) -> None:
        if _validates_after(runner, done) or done >= _total(runner):
            batches = list(self.recent)
        elif self.saver.is_due(runner, done):
            batches = list(self.recent)[-math.ceil(IMAGES_TO_SAVE / len(self.recent[0]["inputs"])) :]
        else:
            return
        if not self.saver.by_epoch:  # a run that is resumed from here has none of them
            self.recent.clear()
        own = runner.model.module if is_model_wrapper(runner.model) else runner.model
        average = next((hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)), None)
        refresh_norms(average.module if average else own, batches)
        if average and not average.update_buffers:  # then validation takes the trained model's
            for ours, theirs in zip(own.buffers(), average.module.buffers(), strict=True):
                ours.copy_(theirs)


@torch.no_grad()
def refresh_norms(model: Any, batches: list) -> None:
    """Each learning norm gets the mean of its statistics over the batches' images."""
    was_training, replay = model.training, vars(model).get("replay")
    model.train()
    momenta = {norm: norm.momentum for norm in model.modules() if getattr(norm, "track_running_stats", False)}
    try:
        vars(model).update({"replay": None} if replay else {})  # a CUDA graph has the momentum built in
        images = 0
        for batch in batches if momenta else ():
            images += len(batch["inputs"])
            for norm in momenta:
                norm.momentum = len(batch["inputs"]) / images
            model(**model.data_preprocessor(batch, True), mode="loss")
    finally:
        vars(model).update({"replay": replay} if replay else {})
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)
