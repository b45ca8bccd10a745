"""mmengine's Runner, with checkpoints that are plain data, and on any device."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn

from r2mm.checkpoint import CARD_KEY, load_weights, plain, read_checkpoint, write_atomically, write_checkpoint
from r2mm.compat.unpickling import data_only_loading
from r2mm.data.drawing import class_colour
from r2mm.deploy.loading import card_of
from r2mm.engine.cards import card_for
from r2mm.engine.configs import config_text
from r2mm.engine.metrics import GatheredMetric
from r2mm.engine.transfer import start_from
from r2mm.errors import UserError
from r2mm.models.backbone import R2Net


class R2mmRunner(Runner):
    """Takes a config that ``plan`` has resolved."""

    @property
    def bare_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def classes(self) -> list[str]:
        return list(self.train_dataloader.dataset.metainfo["classes"])

    def _log_env(self, env_cfg: dict) -> None:
        """Keep the pages about the environment and the hooks off the screen; ``config.py`` has the config."""
        self.logger.info(f"torch {torch.__version__} on {self.world_size} × {get_device()}, seed {self.seed}")
        self.logger.handlers[0].addFilter(self._worth_showing)

    @staticmethod
    def _worth_showing(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(
            ("Hooks will", "Exp name", "Distributed training is not", '"FileClient"', '"HardDisk', "The prefix is")
        )

    @master_only
    def dump_config(self) -> None:
        if self.cfg.get("train_cfg"):
            text = config_text(self.cfg)
            write_atomically(Path(self.work_dir) / "config.py", lambda path: path.write_text(text, encoding="utf-8"))

    def build_model(self, model: Any) -> nn.Module:
        try:
            built = super().build_model(model)
        except (KeyError, TypeError) as error:
            raise UserError(f"cannot build the config's model: {str(error).splitlines()[0]}") from None
        backbone, expected = (
            getattr(built, "backbone", None),
            getattr(getattr(built, "neck", None), "in_channels", None),
        )
        if isinstance(backbone, R2Net) and expected is not None and list(expected) != backbone.out_channels:
            raise UserError(f"the neck's in_channels are {expected}, but the backbone gives {backbone.out_channels}")
        return built

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == "cpu":
            unused = self.cfg.get("find_unused_parameters", False)
            return MMDistributedDataParallel(
                revert_sync_batchnorm(model), broadcast_buffers=False, find_unused_parameters=unused
            )
        return super().wrap_model(model_wrapper_cfg, model)

    def _with_dataset(self, loop: Any) -> Any:
        for metric in loop.evaluator.metrics:
            if isinstance(metric, GatheredMetric):
                metric.dataset, metric.work_dir = loop.dataloader.dataset, Path(self.work_dir)
        return loop

    def build_val_loop(self, loop: Any) -> Any:
        return self._with_dataset(super().build_val_loop(loop))

    def build_test_loop(self, loop: Any) -> Any:
        return self._with_dataset(super().build_test_loop(loop))

    def _init_model_weights(self) -> None:
        if not self._resume:
            with data_only_loading():  # for any init_cfg
                super()._init_model_weights()

    def load_or_resume(self) -> None:
        super().load_or_resume()
        # By now EMAHook has made its copy of the model, which needs no graphs.
        if get_device() == "cuda" and self.cfg.get("cuda_graphs") and hasattr(self.bare_model, "use_cuda_graphs"):
            self.bare_model.use_cuda_graphs()

    def _read(self, source: str) -> dict[str, Any]:
        checkpoint = read_checkpoint(source)
        prefix = getattr(self.bare_model, "PREFIX", "")
        checkpoint["state_dict"] = {prefix + key: value for key, value in checkpoint["state_dict"].items()}
        return checkpoint

    def load_checkpoint(self, filename: str, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = self._read(filename)
        if self._train_loop is None:
            load_weights(self.bare_model, checkpoint["state_dict"], filename)
        else:
            self.logger.info(start_from(self.bare_model, self.cfg.model, self.classes, checkpoint, filename))
        self.call_hook("after_load_checkpoint", checkpoint={**checkpoint, "state_dict": self.bare_model.state_dict()})
        self._has_loaded = True
        return checkpoint

    def resume(self, filename: str, *_: Any, **__: Any) -> None:
        checkpoint, loop = self._read(filename), self.train_loop
        meta, card = checkpoint.get("meta", {}), card_of(checkpoint, filename)
        if "optimizer" not in checkpoint:
            raise UserError(f"{filename} has no optimiser state: resume from last.pth, or start from it with load_from")
        if card and card.classes != self.classes:
            raise UserError(f"{filename} was trained on other classes: start from it with load_from instead")
        if meta.get("epoch_length", len(self.train_dataloader)) != len(self.train_dataloader):
            raise UserError(f"{filename} was trained with another batch size or data: resume with the run's config.py")
        load_weights(self.bare_model, checkpoint["state_dict"], filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)  # EMAHook takes the averaged weights out
        load_weights(self.bare_model, checkpoint["state_dict"], filename)
        loop._epoch, loop._iter, self._seed = meta["epoch"], meta["iter"], meta["seed"]
        self.train_dataloader.sampler.seed = meta["seed"]

        # The schedule is replayed, not restored, so that it follows a config that now runs for longer.
        self._replay_schedule(meta["iter"], meta["epoch"])
        scheduled = [{k: v for k, v in group.items() if k != "params"} for group in self.optim_wrapper.param_groups]
        self.optim_wrapper.load_state_dict(checkpoint["optimizer"])
        for group, values in zip(self.optim_wrapper.param_groups, scheduled, strict=True):
            group.update(values)
        self._has_loaded = True
        self.logger.info(f"resumed from {filename} after epoch {self.epoch}, step {self.iter}")

    def _replay_schedule(self, steps: int, epochs: int) -> None:
        per_epoch = len(self.train_dataloader)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping before the optimiser has
            for step in range(1, steps + 1):
                for by_epoch in (False, True) if epochs and step % per_epoch == 0 else (False,):
                    for scheduler in self.param_schedulers or ():
                        if scheduler.by_epoch == by_epoch:
                            scheduler.step()

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        save_optimizer: bool = True,
        meta: dict | None = None,
        by_epoch: bool = True,
        **_: Any,
    ) -> None:
        state, classes = self.bare_model.state_dict(), self.classes
        if (
            not torch.cat([tensor.flatten() for tensor in state.values() if tensor.is_floating_point()])
            .isfinite()
            .all()
        ):
            raise UserError(f"the weights are not finite after step {self.iter}; {filename} keeps the last good ones")
        progress = dict(
            epoch=self.epoch + by_epoch, iter=self.iter + (not by_epoch), epoch_length=len(self.train_dataloader)
        )
        dataset_meta = dict(classes=tuple(classes), palette=[class_colour(i) for i in range(len(classes))])
        checkpoint = {
            CARD_KEY: card_for(self.cfg, classes).to_plain(),
            "meta": {**progress, "seed": self.seed, "dataset_meta": dataset_meta, **(meta or {})},
            "state_dict": state,
        }
        self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        if save_optimizer:
            checkpoint["optimizer"] = self.optim_wrapper.state_dict()
        else:
            checkpoint.pop("ema_state_dict", None)
        prefix = getattr(self.bare_model, "PREFIX", "")
        checkpoint["state_dict"] = {key.removeprefix(prefix): value for key, value in state.items()}
        write_checkpoint(Path(out_dir) / filename, plain(checkpoint))
