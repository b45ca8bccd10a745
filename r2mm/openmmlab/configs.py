"""Find, read, walk and write configs."""

import difflib
from collections.abc import Iterator, Mapping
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
# What the runner or the plan reads, even where a config leaves it out.
_OPTIONAL = {"work_dir", "load_from", "resume", "randomness", "log_level", "custom_hooks", "custom_imports", "sync_bn"}
_OPTIONAL |= {"find_unused_parameters", "compile", "auto_scale_lr", "model_wrapper_cfg", "default_hooks"}
_OPTIONAL |= {"global_batch", "tiling", "boxes", "bands"}
FOLDER_TYPES = ("DetectionFolder", "ClassificationFolder")
_find_base = Config._get_cfg_path
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def packaged_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(PACKAGED.glob("*/*.py")) if not path.parent.name.startswith("_")}


def find_config(name: str | Path) -> Path:
    """A file, or a packaged config by its name or by its path in the repository."""
    path, packaged = Path(name).expanduser(), packaged_configs()
    if path.is_file():
        return path
    if path.stem in packaged and packaged[path.stem].as_posix().endswith(path.with_suffix(".py").as_posix()):
        return packaged[path.stem]
    close = difflib.get_close_matches(path.stem, packaged, 1)
    raise UserError(f"{name}: no such config; {f'did you mean {close[0]}? ' if close else ''}`r2mm config` lists them")


def _base_or_packaged(name: str, child: str) -> tuple[str, str | None]:
    """``_base_ = "configs/..."`` names a packaged config wherever the user has no such file."""
    path, scope = _find_base(name, child)
    packaged = PACKAGED / name.removeprefix("configs/")
    return str(packaged if name.startswith("configs/") and not Path(path).is_file() else path), scope


def merge_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """As ``--cfg-options`` does."""
    sets_a_part = isinstance(options.get("tiling"), Mapping) or any(key.startswith("tiling.") for key in options)
    if sets_a_part and not isinstance(cfg.get("tiling"), Mapping):
        cfg.tiling = {}
    for key, value in options.items():
        cfg.merge_from_dict({key: value})


def load_config(name: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    path = find_config(name)
    if path.suffix != ".py":
        raise UserError(f"{name} is not a config: its name must end in .py")
    try:
        with replaced(Config, "_get_cfg_path", staticmethod(_base_or_packaged)):
            cfg = Config.fromfile(str(path), format_python_code=False)
        unknown = [key for key in options or {} if key.partition(".")[0] not in {*cfg, *_OPTIONAL}]
        merge_options(cfg, options or {})
    except Exception as error:  # a config is a program
        raise UserError(f"cannot read the config {name}: {type(error).__name__}: {error}") from None
    if "model" not in cfg:
        raise UserError(f"{name} is not a whole config: it has no model")
    if unknown:
        settings = [key for key in cfg if key not in unknown]
        inside = [f"{key}.{unknown[0]}" for key in settings if isinstance(cfg[key], Mapping) and unknown[0] in cfg[key]]
        close = inside or difflib.get_close_matches(unknown[0], settings, 1)
        raise UserError(f"{name} has no setting {unknown[0]}" + (f"; did you mean {close[0]}?" if close else ""))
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
