"""Find, read, walk and write configs."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from r2mm.errors import UserError
from r2mm.text import table

_PACKAGE = Path(__file__).parents[1]
PACKAGED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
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


def load_config(name: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    path = find_config(name)
    if path.suffix != ".py":
        raise UserError(f"{name} is not a config: its name must end in .py")
    try:
        cfg = Config.fromfile(str(path), format_python_code=False)
        cfg.merge_from_dict(dict(options or {}))
    except Exception as error:  # a config is a program
        raise UserError(f"cannot read the config {name}: {type(error).__name__}: {error}") from None
    if "model" not in cfg:
        raise UserError(f"{name} is not a whole config: it has no model")
    return cfg


def config_text(cfg: Config) -> str:
    """The config as one file that needs no other."""
    # mmengine would substitute whatever a class name or a path has between double braces.
    return Config(cfg.to_dict()).pretty_text.replace("{{", "{\\x7b")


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
