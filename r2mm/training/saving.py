"""A runner's state as a checkpoint of plain data, and back."""

import warnings
from dataclasses import asdict
from typing import Any

import torch

from r2mm.checkpoints.files import CARD_KEY, ModelCard, load_weights, plain
from r2mm.data.drawing import class_colour
from r2mm.errors import UserError
from r2mm.inference.loading import card_of


def snapshot(runner: Any, progress: dict[str, Any], with_optimizer: bool) -> dict[str, Any]:
    state, classes = runner.bare_model.state_dict(), runner.classes
    numbers = torch.cat([tensor.flatten() for tensor in state.values() if tensor.is_floating_point()])
    if not numbers.isfinite().all():
        raise UserError(f"the weights are not finite after step {runner.iter}; the last good checkpoints are kept")
    dataset_meta = dict(classes=tuple(classes), palette=[class_colour(i) for i in range(len(classes))])
    meta = dict(progress, seed=runner.seed, epoch_length=len(runner.train_dataloader), dataset_meta=dataset_meta)
    checkpoint = {CARD_KEY: runner.card.to_plain(), "meta": meta, "state_dict": state}
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    if with_optimizer:
        checkpoint["optimizer"] = runner.optim_wrapper.state_dict()
    else:
        checkpoint.pop("ema_state_dict", None)
    checkpoint["state_dict"] = {key.removeprefix(runner.prefix): value for key, value in state.items()}
    return plain(checkpoint)


def _settings(card: ModelCard) -> dict[str, Any]:
    """What must not change within a run, by dotted name."""

    def flat(value: Any, name: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {name: list(value) if isinstance(value, tuple) else value}
        free = ("test_cfg", "init_cfg", "with_cp", "class_width")
        parts = (flat(item, f"{name}.{key}") for key, item in value.items() if key not in free)
        return {key: item for part in parts for key, item in part.items()}

    return flat(asdict(card), "")


def _check_same_run(runner: Any, checkpoint: dict[str, Any], source: str) -> None:
    if "optimizer" not in checkpoint:
        raise UserError(f"{source} has no optimiser state: resume from last.pth, or start from it with --load-from")
    steps, card = len(runner.train_dataloader), card_of(checkpoint, source)
    now = _settings(runner.card) | {".steps an epoch": steps}
    then = (_settings(card) if card else now) | {".steps an epoch": checkpoint["meta"].get("epoch_length", steps)}
    if changed := [key for key in {**then, **now} if then.get(key) != now.get(key)]:
        key = changed[0]
        raise UserError(
            f"{source} was trained with {key[1:]} {then.get(key)}, not {now.get(key)}: resume with the run's config.py"
        )


def _replay_schedule(runner: Any) -> None:
    """Replayed, not restored, so that it follows a config that now runs for longer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about stepping before the optimiser has
        for step in range(1, runner.iter + 1):
            ends_epoch = runner.epoch and step % len(runner.train_dataloader) == 0
            for by_epoch in (False, True) if ends_epoch else (False,):
                for scheduler in runner.param_schedulers or ():
                    if scheduler.by_epoch == by_epoch:
                        scheduler.step()


def restore(runner: Any, checkpoint: dict[str, Any], source: str) -> None:
    _check_same_run(runner, checkpoint, source)
    load_weights(runner.bare_model, checkpoint["state_dict"], source)  # names a mismatch before any hook meets it
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)  # EMAHook swaps the trained weights in
    load_weights(runner.bare_model, checkpoint["state_dict"], source)
    meta, wrapper = checkpoint["meta"], runner.optim_wrapper
    runner.train_loop._epoch, runner.train_loop._iter = meta["epoch"], meta["iter"]
    runner._seed = runner.train_dataloader.sampler.seed = meta["seed"]
    _replay_schedule(runner)
    scheduled = [{key: value for key, value in group.items() if key != "params"} for group in wrapper.param_groups]
    wrapper.load_state_dict(checkpoint["optimizer"])
    for group, values in zip(wrapper.param_groups, scheduled, strict=True):
        group.update(values)
