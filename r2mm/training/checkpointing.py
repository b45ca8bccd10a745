"""When a run saves, and what is done first so that what it saves is right."""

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


def validates_after(runner: Any, epochs: int, steps: int) -> bool:
    loop = runner.train_loop
    done, total = (epochs, loop.max_epochs) if hasattr(loop, "run_epoch") else (steps, loop.max_iters)
    return bool(runner.val_loop) and done >= loop.val_begin and (done % loop.val_interval == 0 or done >= total)


@HOOKS.register_module()
class LastAndBestHook(Hook):
    """Write ``last.pth`` every ``interval`` epochs or steps, and ``best.pth`` by a validation score.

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
        self.saved_after: int | None = None

    def saves_after(self, runner: Any, epochs: int | None, steps: int) -> bool:
        """``epochs`` is ``None`` within one."""
        done = epochs if self.by_epoch else steps
        return done is not None and ((self.interval > 0 and done % self.interval == 0) or steps >= runner.max_iters)

    def before_train(self, runner: Any) -> None:
        if (Path(runner.work_dir) / BEST).is_file():
            self.best = read_checkpoint(Path(runner.work_dir) / BEST).get("meta", {})
        if runner.iter:
            self.saved_after = runner.iter
            if validates_after(runner, runner.epoch, runner.iter):  # it may have stopped in that validation
                runner.val_loop.run()
        elif runner.val_loop and getattr(runner, "starts_skilled", False):
            self._save(runner, LAST, 0, 0)
            runner.val_loop.run()

    def after_train_epoch(self, runner: Any) -> None:
        if self.by_epoch and self.saves_after(runner, runner.epoch + 1, runner.iter):
            self._save_last(runner, runner.epoch + 1, runner.iter)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.saves_after(runner, None, runner.iter + 1):
            self._save_last(runner, runner.epoch, runner.iter + 1)

    def _save(self, runner: Any, name: str, epochs: int, steps: int, **more: Any) -> None:
        meta = dict(epoch=epochs, iter=steps, **more)
        runner.save_checkpoint(runner.work_dir, name, save_optimizer=name != BEST, meta=meta, by_epoch=self.by_epoch)
        self.saved_after = steps if name == LAST else self.saved_after

    def _save_last(self, runner: Any, epochs: int, steps: int) -> None:
        self._save(runner, LAST, epochs, steps)
        if self.kept and steps:
            unit, done = ("epoch", epochs) if self.by_epoch else ("iter", steps)
            self._save(runner, f"{unit}_{done}.pth", epochs, steps)
            if is_main_process() and self.kept > 0:
                (Path(runner.work_dir) / f"{unit}_{done - self.kept * self.interval}.pth").unlink(missing_ok=True)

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
            self.best = dict(epoch=runner.epoch, metric=name, score=score)
            self._save(runner, BEST, runner.epoch, runner.iter, metric=name, score=score)
        if self.saved_after == runner.iter:  # again, with the thresholds that fit these weights
            self._save_last(runner, runner.epoch, runner.iter)

    def after_train(self, runner: Any) -> None:
        if "score" not in self.best:  # nothing was validated
            self._save(runner, BEST, runner.epoch, runner.iter)


@HOOKS.register_module()
class FreshNormsHook(Hook):
    """Early in a run, measure the norms' statistics on the latest batches before weights are validated or saved."""

    priority = "LOW"  # after EMAHook's step, and before the checkpoint

    def before_train(self, runner: Any) -> None:
        self.recent: deque = deque()

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not batch_idx or runner.iter >= SETTLED:  # a resumed run has only its own epoch's batches
            self.recent.clear()
        if runner.iter < SETTLED:
            self.recent.append(data_batch)
            if (len(self.recent) - 1) * len(data_batch["inputs"]) >= IMAGES_TO_VALIDATE:
                self.recent.popleft()
            self._refresh_if_needed(runner, None, runner.iter + 1)

    def after_train_epoch(self, runner: Any) -> None:
        self._refresh_if_needed(runner, runner.epoch + 1, runner.iter)

    def _refresh_if_needed(self, runner: Any, epochs: int | None, steps: int) -> None:
        savers = [hook for hook in runner.hooks if isinstance(hook, LastAndBestHook)]
        validates = (epochs or not hasattr(runner.train_loop, "run_epoch")) and validates_after(
            runner, epochs or 0, steps
        )
        if self.recent and (validates or any(hook.saves_after(runner, epochs, steps) for hook in savers)):
            most = math.ceil(IMAGES_TO_SAVE / len(self.recent[0]["inputs"]))
            averages = [hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)]
            batches = list(self.recent)[0 if validates or steps >= runner.max_iters else -most :]
            own = runner.model.module if is_model_wrapper(runner.model) else runner.model
            for model in [average.module for average in averages] or [own]:
                refresh_norms(model, batches)
                if averages and not averages[0].update_buffers:  # then validation takes the trained model's
                    for ours, theirs in zip(own.buffers(), model.buffers(), strict=True):
                        ours.copy_(theirs)


@torch.no_grad()
def refresh_norms(model: Any, batches: list) -> None:
    """Each learning norm gets the mean of its statistics over the batches."""
    was_training, replay = model.training, vars(model).get("replay")
    model.train()
    momenta = {norm: norm.momentum for norm in model.modules() if getattr(norm, "track_running_stats", False)}
    try:
        vars(model).update({"replay": None} if replay else {})  # a CUDA graph has the momentum built in
        for count, batch in enumerate(batches if momenta else (), 1):
            for norm in momenta:
                norm.momentum = 1 / count
            model(**model.data_preprocessor(batch, True), mode="loss")
    finally:
        vars(model).update({"replay": replay} if replay else {})
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)
