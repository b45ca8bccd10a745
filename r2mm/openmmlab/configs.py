"""Find, read, walk and write configs."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from r2mm.checkpoints.migrations import migrate_dataset_config
from r2mm.errors import UserError
from r2mm.patching import replaced
from r2mm.text import table

_PACKAGE = Path(__file__).parents[1]
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
AUTO = "auto"
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
# What the runner or the plan reads. Any other name at a config's top is only a variable of that file.
_SETTINGS = {*LOADERS, "model", "train_cfg", "val_cfg", "test_cfg", "val_evaluator", "test_evaluator", "optim_wrapper"}
_SETTINGS |= {"param_scheduler", "auto_scale_lr", "default_hooks", "custom_hooks", "custom_imports", "default_scope"}
_SETTINGS |= {"work_dir", "load_from", "resume", "randomness", "env_cfg", "experiment_name", "visualizer", "compile"}
_SETTINGS |= {"log_level", "log_processor", "sync_bn", "find_unused_parameters", "model_wrapper_cfg"}
_SETTINGS |= {"activation_checkpointing", "efficient_conv_bn_eval"}
_SETTINGS |= {"input_size", "global_batch", "tiling", "boxes", "bands", "cuda_graphs"}
FOLDER_TYPES = ("DetectionFolder", "ClassificationFolder")
_find_base = Config._get_cfg_path


def packaged_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PACKAGED.glob("*/*.py")) if not path.parent.name.startswith("_")}


def find_config(name: str | Path) -> Path:
    """A file, or a packaged config by its name or by its path in the repository."""
    path, packaged = Path(name).expanduser(), packaged_configs()
    if path.is_file():
        return path
    if path.stem in packaged and packaged[path.stem].as_posix().endswith(path.with_suffix(".py").as_posix()):
        return packaged[path.stem]
    if path.is_dir():
        raise UserError(f"{name} is a folder, not a config; a folder of data goes after --data")
    close = difflib.get_close_matches(path.stem, packaged, 1)
    raise UserError(f"{name}: no such config; {f'did you mean {close[0]}? ' if close else ''}`r2mm config` lists them")


def _base_or_packaged(name: str, child: str) -> tuple[str, str | None]:
    """``_base_ = "configs/..."`` names a packaged config wherever the user has no such file."""
    path, scope = _find_base(name, child)
    packaged = PACKAGED / name.removeprefix("configs/")
    is_packaged = name.startswith("configs/") and packaged.is_file() and not Path(path).is_file()
    return str(packaged if is_packaged else path), scope


def merge_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """As ``--cfg-options`` does."""
    sets_a_part = isinstance(options.get("tiling"), Mapping) or any(key.startswith("tiling.") for key in options)
    if sets_a_part and not isinstance(cfg.get("tiling"), Mapping):
        cfg.tiling = {}
    for key, value in options.items():
        cfg.merge_from_dict({key: value})


def refuse_unread(cfg: Config, name: object, options: Mapping[str, Any]) -> None:
    for option in options:
        if (key := option.partition(".")[0]) in _SETTINGS:
            continue
        inside = [
            path for path in dotted(cfg.to_dict()) if path.endswith(f".{key}") and path.split(".")[0] in _SETTINGS
        ]
        close = sorted(inside, key=len) or difflib.get_close_matches(option, sorted(_SETTINGS), 1)
        cause = (
            f"uses {key} only as a variable, so setting it does nothing" if key in cfg else f"has no setting {option}"
        )
        raise UserError(f"{name} {cause}" + (f"; did you mean {close[0]}?" if close else ""))
    if cfg.get("runner_type", "Runner") != "Runner":
        raise UserError("r2mm has a runner of its own, and cannot obey runner_type: use mmdet's tools")
    if cfg.get("data_preprocessor") not in (None, cfg.model.get("data_preprocessor")) and of_type(cfg.model, "SBDet"):
        raise UserError(f"{name} has a data_preprocessor that its model does not use: set model.data_preprocessor")


def load_config(name: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    path = find_config(name)
    if path.suffix != ".py":
        raise UserError(f"{name} is not a config: its name must end in .py")
    try:
        with replaced(Config, "_get_cfg_path", staticmethod(_base_or_packaged)):
            cfg = Config.fromfile(str(path), format_python_code=False)
        if "model" not in cfg:
            raise UserError(f"{name} is not a whole config: it has no model")
        refuse_unread(cfg, name, options or {})
        merge_options(cfg, options or {})
    except UserError:
        raise
    except Exception as error:  # a config is a program
        raise UserError(f"cannot read the config {name}: {type(error).__name__}: {error}") from None
    size = cfg.get("input_size", AUTO)
    if size != AUTO and (not isinstance(size, int) or size < 1):
        raise UserError(f"input_size must be a number of pixels, not {size!r}")
    for dataset in of_type(cfg, "DetectionFolder"):
        migrate_dataset_config(dataset)
    return cfg


def config_text(cfg: Config) -> str:
    """The config as one file that needs no other."""
    # mmengine lets no config put a dict over its base's None.
    settings = {key: value for key, value in cfg.to_dict().items() if key != "tiling" or value}
    # It would also substitute whatever a class name or a path has between double braces.
    return Config(settings).pretty_text.replace("{{", "{\\x7b")


def dotted(settings: Mapping, skipping: Collection[str] = ()) -> dict[str, Any]:
    """The values of nested dicts, by names such as ``--cfg-options`` takes."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in skipping:
            is_nested = isinstance(value, Mapping)
            flat |= {f"{key}.{k}": v for k, v in dotted(value, skipping).items()} if is_nested else {str(key): value}
    return flat


def dicts_in(value: Any) -> Iterator[Any]:
    """Every dict at any depth of a config."""
    if isinstance(value, Config | Mapping):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from dicts_in(item)


def of_type(value: Any, *types: str) -> list[Any]:
    return [entry for entry in dicts_in(value) if entry.get("type") in types]


def innermost_dataset(loader: Any) -> Any:
    """The data set inside any of mmdet's wrappers."""
    dataset = loader["dataset"]
    while "dataset" in dataset or "datasets" in dataset:
        dataset = dataset["dataset"] if "dataset" in dataset else dataset["datasets"][0]
    return dataset


def datasets_of(cfg: Config) -> dict[str, Any]:
    """The innermost data set config of each loader that there is, by 'train', 'val' and 'test'."""
    return {name.partition("_")[0]: innermost_dataset(cfg[name]) for name in LOADERS if cfg.get(name)}


def has_masks(cfg: Config) -> bool:
    return any(step.get("with_mask") for step in of_type(cfg.get("train_dataloader"), "LoadAnnotations"))


def task_of(cfg: Config) -> str:
    return "classify" if cfg.model.get("type") == "TimmClassifier" else "detect"


def set_num_classes(model: Any, count: int) -> None:
    for part in dicts_in(model):
        if "num_classes" in part and part.get("type") != "RPNHead":
            part["num_classes"] = count


def list_configs() -> str:
    first_lines = {
        name: path.read_text(encoding="utf-8").partition("\n")[0] for name, path in packaged_configs().items()
    }
    return table([["config", "what it is"], *([name, line.removeprefix("# ")] for name, line in first_lines.items())])


def copy_config(name: str, target: Path | None) -> Path:
    text, target = config_text(load_config(name)), target or Path(find_config(name).name)
    if target.exists():
        raise UserError(f"{target} exists already: choose another --out")
    target.write_text(text, encoding="utf-8")
    return target
