"""mmengine's Runner, with checkpoints that are plain data, and on any device."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from torch import nn

from r2mm.checkpoints.files import ModelCard, load_weights, read_checkpoint, write_atomically, write_checkpoint
from r2mm.checkpoints.unpickling import data_only_loading
from r2mm.errors import UserError
from r2mm.models.backbone import R2Net
from r2mm.openmmlab.configs import config_text
from r2mm.training.cards import card_for
from r2mm.training.metrics import GatheredMetric
from r2mm.training.run_folder import CONFIG, CONFIG_HEADER
from r2mm.training.saving import restore, snapshot
from r2mm.training.transfer import start_from

_CHATTER = ("Hooks will", "Exp name", "Distributed training is not", "The prefix is", "Gradient accumulative may")


@contextmanager
def _building(part: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AssertionError, FileNotFoundError) as error:
        cause = str(error).strip("'\"").partition(" Please check")[0].partition("\n")[0] or type(error).__name__
        raise UserError(f"cannot build the config's {part}: {cause}") from None


class R2mmRunner(Runner):
    """Takes a config that ``plan`` has resolved."""

    held_out: Sequence[str] = ()  # the images that were taken out of train for validation

    @property
    def bare_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def prefix(self) -> str:
        """What the model's keys have, and its checkpoints leave out."""
        return getattr(self.bare_model, "PREFIX", "")

    @property
    def classes(self) -> list[str]:
        return list(self.train_dataloader.dataset.metainfo["classes"])

    @property
    def card(self) -> ModelCard:
        return card_for(self.cfg, self.classes, self.held_out)

    def _log_env(self, env_cfg: dict) -> None:
        """One line in place of mmengine's pages; ``config.py`` has the config."""
        self.logger.info(f"torch {torch.__version__} on {self.world_size} × {get_device()}, seed {self.seed}")
        self.logger.handlers[0].addFilter(self._worth_showing)

    @staticmethod
    def _worth_showing(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_CHATTER)

    def dump_config(self) -> None:
        """Left until a resume has been accepted, as the earlier config may be the one that is needed."""

    @master_only
    def _describe_run(self) -> None:
        texts = {CONFIG: CONFIG_HEADER + config_text(self.cfg), "held_out.txt": "\n".join([*self.held_out, ""])}
        for name, text in texts.items():
            if data := text.encode(errors="replace"):
                write_atomically(Path(self.work_dir) / name, partial(Path.write_bytes, data=data))

    def build_model(self, model: Any) -> nn.Module:
        with _building("model"):
            built = super().build_model(model)
        backbone, neck = getattr(built, "backbone", None), getattr(built, "neck", None)
        expected = getattr(neck, "in_channels", None)
        if isinstance(backbone, R2Net) and expected is not None and list(expected) != backbone.out_channels:
            raise UserError(f"the neck's in_channels are {expected}, but the backbone gives {backbone.out_channels}")
        return built

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == "cpu":
            options = dict(
                broadcast_buffers=False, find_unused_parameters=self.cfg.get("find_unused_parameters", False)
            )
            return MMDistributedDataParallel(revert_sync_batchnorm(model), **options)
        return super().wrap_model(model_wrapper_cfg, model)

    def build_train_loop(self, loop: Any) -> Any:
        with _building("training loop"):
            return super().build_train_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with _building("optimiser"):
            return super().build_optim_wrapper(optim_wrapper)

    def _with_dataset(self, loop: Any) -> Any:
        for metric in loop.evaluator.metrics:
            if isinstance(metric, GatheredMetric):
                metric.dataset, metric.work_dir = loop.dataloader.dataset, Path(self.work_dir)
        return loop

    def build_val_loop(self, loop: Any) -> Any:
        with _building("validation loop"):
            return self._with_dataset(super().build_val_loop(loop))

    def build_test_loop(self, loop: Any) -> Any:
        with _building("test loop"):
            return self._with_dataset(super().build_test_loop(loop))

    def _init_model_weights(self) -> None:
        if not self._resume:
            with data_only_loading():  # for any init_cfg
                super()._init_model_weights()

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if self._train_loop is not None:
            self._describe_run()
            # By now EMAHook has made its copy of the model, which needs no graphs.
            if get_device() == "cuda" and self.cfg.get("cuda_graphs") and hasattr(self.bare_model, "use_cuda_graphs"):
                self.bare_model.use_cuda_graphs()

    def _read(self, source: str) -> dict[str, Any]:
        checkpoint = read_checkpoint(source)
        checkpoint["state_dict"] = {self.prefix + key: value for key, value in checkpoint["state_dict"].items()}
        return checkpoint

    def load_checkpoint(self, filename: str, *_: Any, **__: Any) -> dict[str, Any]:
        checkpoint = self._read(filename)
        if self._train_loop is None:
            load_weights(self.bare_model, checkpoint["state_dict"], filename)
        else:
            self.logger.info(start_from(self.bare_model, self.cfg.model, self.classes, checkpoint, filename))
        loaded = {**checkpoint, "state_dict": self.bare_model.state_dict()}
        self.call_hook("after_load_checkpoint", checkpoint=loaded)
        self._has_loaded = True
        return checkpoint

    def resume(self, filename: str, *_: Any, **__: Any) -> None:
        restore(self, self._read(filename), filename)
        self._has_loaded = True
        self.logger.info(f"resumed from {filename} after step {self.iter} of {self.max_iters}")

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        save_optimizer: bool = True,
        meta: Any = None,
        by_epoch: bool = True,
        **_: Any,
    ) -> None:
        progress = {"epoch": self.epoch + by_epoch, "iter": self.iter + (not by_epoch), **(meta or {})}
        write_checkpoint(Path(out_dir) / filename, snapshot(self, progress, save_optimizer))
