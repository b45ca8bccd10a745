"""mmengine's Runner, with checkpoints that are plain data, and on any device."""

import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, ConfigDict
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import LogProcessor, Runner, ValLoop
from torch import nn

from r2mm.checkpoints.card import ModelCard, digest
from r2mm.checkpoints.files import load_weights, read_checkpoint, write_checkpoint, write_text
from r2mm.checkpoints.unpickling import data_only_loading
from r2mm.errors import UserError
from r2mm.evaluation.mmdet_metrics import give_labels
from r2mm.evaluation.unseen import HELD_OUT
from r2mm.models.backbone import R2Net
from r2mm.openmmlab.configs import config_text
from r2mm.openmmlab.datasets import DetectionFolder
from r2mm.openmmlab.sampler import obey_draws
from r2mm.text import printable
from r2mm.training.planning import Plan
from r2mm.training.run_folder import CONFIG, CONFIG_HEADER, RunFolder
from r2mm.training.saving import restore, snapshot
from r2mm.training.transfer import start_from
from r2mm.training.validation import PredictorLoop, suits_our_predictor

_RUNS = itertools.count(1)
_CHATTER = ("Hooks will", "Exp name", "Distributed training is not", "The prefix is", "Gradient accumulative may")


@contextmanager
def _building(part: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AssertionError, FileNotFoundError) as error:
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)  # without a key's quotes
        cause = text.partition(" Please check")[0].partition("\n")[0] or type(error).__name__
        raise UserError(f"cannot build the config's {part}: {cause}") from None


def _digest_of_records(dataset: Any) -> str:
    """For mmdet's own data sets: a few images' names and boxes."""
    rows = range(0, len(dataset), -(-len(dataset) // 32)) if hasattr(dataset, "get_data_info") else ()
    records = [dataset.get_data_info(row) for row in rows]
    return digest([repr((len(dataset), Path(one.get("img_path") or "").name, one.get("instances"))) for one in records])


class _EpochOfTotal(LogProcessor):
    def get_log_after_iter(self, runner: Runner, batch_idx: int, mode: str) -> tuple[dict, str]:
        tag, line = super().get_log_after_iter(runner, batch_idx, mode)
        return tag, re.sub(r"^(Epoch\(train\) *\[\d+)", rf"\1/{runner.max_epochs}", line) if mode == "train" else line


class R2mmRunner(Runner):
    """Trains as ``for_plan`` makes it. To test, ``from_cfg`` is enough."""

    plan: Plan
    card: ModelCard  # the plan's, with the latest thresholds
    identity: dict[str, Any]  # the plan's, for any data set
    folder: RunFolder
    starts_skilled = False  # from a checkpoint that knows some of the classes

    @classmethod
    def for_plan(cls, plan: Plan, folder: RunFolder) -> "R2mmRunner":
        with _building("runner"):
            runner = cls.from_cfg(plan.config)
        runner.plan, runner.card, runner.folder = plan, plan.card, folder
        if folder.checkpoint:
            runner._resume, runner._load_from = True, str(folder.checkpoint)
        for note in plan.notes:
            runner.logger.info(printable(note))
        return runner

    def train(self) -> nn.Module:
        try:
            return super().train()
        finally:
            self.folder.release()

    @property
    def bare_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def prefix(self) -> str:
        """What the model's keys have, and its checkpoints leave out."""
        return getattr(self.bare_model, "PREFIX", "")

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
        # With a work_dir, mmdet's tools would write over this run.
        cfg = Config({key: value for key, value in self.cfg.to_dict().items() if key != "work_dir"})
        texts = {CONFIG: CONFIG_HEADER + config_text(cfg), HELD_OUT: "\n".join([*self.plan.held_out, ""])}
        for name, text in texts.items():
            if text:
                write_text(Path(self.work_dir) / name, text)

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        """mmengine keeps one logger and one visualizer for each name, which would write to an earlier run's folder."""
        self._experiment_name += f"_{next(_RUNS)}"
        return super().build_logger(*args, **kwargs)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        named = {**visualizer, "name": self.experiment_name} if isinstance(visualizer, dict) else visualizer
        return super().build_visualizer(named)

    def build_log_processor(self, log_processor: Any) -> LogProcessor:
        settings = dict(log_processor)
        if settings.pop("type", "LogProcessor") != "LogProcessor":
            return super().build_log_processor(log_processor)
        return _EpochOfTotal(**{key: value for key, value in settings.items() if key != "_scope_"})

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

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        built = super().build_dataloader(dataloader, *args, **kwargs)
        obey_draws(built.dataset)  # before a loop starts its workers
        return built

    def build_train_loop(self, loop: Any) -> Any:
        with _building("training loop"):
            built = super().build_train_loop(loop)
        dataset = built.dataloader.dataset
        self.card = replace(self.card, classes=list(dataset.metainfo["classes"]))
        self.identity = self.plan.identity | {"images": self.plan.identity["images"] or _digest_of_records(dataset)}
        return built

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with _building("param_scheduler"):
            return super().build_param_scheduler(scheduler)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with _building("optimiser"):
            return super().build_optim_wrapper(optim_wrapper)

    def build_val_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and loop.get("type", "ValLoop") == "ValLoop":
            kind = PredictorLoop if suits_our_predictor(self.cfg, "val") else ValLoop
            loop = ConfigDict(loop, type=kind)
        with _building("validation loop"):
            return self._with_labels(super().build_val_loop(loop))

    def build_test_loop(self, loop: Any) -> Any:
        with _building("test loop"):
            return self._with_labels(super().build_test_loop(loop))

    @staticmethod
    def _with_labels(loop: Any) -> Any:
        dataset = loop.dataloader.dataset
        if isinstance(dataset, DetectionFolder):
            give_labels(loop.evaluator, dataset.data, dataset.data_list)
        return loop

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
            self.starts_skilled, note = start_from(self.bare_model, self.cfg.model, self.card, checkpoint, filename)
            self.logger.info(printable(note))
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
