"""Choose a run's folder so that nothing of the user's, and no other run, is overwritten."""

from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import broadcast_object_list, is_main_process

from r2mm.errors import UserError
from r2mm.folders import earlier_folders, new_folder
from r2mm.training.attach import datasets_of

LAST, BEST, CONFIG = "last.pth", "best.pth", "config.py"
CONFIG_HEADER = "# The resolved config of this run, written by r2mm.\n"


def _choose(cfg: Config, given: str | Path | None, resume: str | bool) -> tuple[Path, Path | str | None]:
    source = Path(cfg.filename)
    if not given and isinstance(resume, str) and Path(resume).name == LAST and Path(resume).is_file():
        given = Path(resume).parent
    if not given and resume is True and source.name == CONFIG and (source.parent / LAST).is_file():
        given = source.parent
    folder = Path(given or cfg.get("work_dir") or Path("work_dirs") / source.stem)
    data = datasets_of(cfg)["train"].get("data_root")
    if data and folder.resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise UserError(f"the run would land inside {data}, which is never written to: give another --work-dir")
    if not given:
        started = [run for run in earlier_folders(folder) if (run / LAST).is_file()]
        folder = started[-1] if resume is True and started else new_folder(folder)

    last, config = folder / LAST, folder / CONFIG
    if config.exists() and not config.read_bytes().startswith(CONFIG_HEADER.strip().encode()):
        raise UserError(f"the run would replace your {config}: choose another --work-dir")
    if resume is True and last.is_file():
        return folder, last
    continues = isinstance(resume, str) and Path(resume).resolve().parent == folder.resolve()
    if (last.exists() or (folder / BEST).exists()) and not continues:
        raise UserError(f"{folder} holds an earlier run: continue it with --resume, or choose another --work-dir")
    return folder, resume if isinstance(resume, str) else None


def choose_work_dir(cfg: Config, given: str | Path | None, resume: str | bool) -> tuple[Path, Path | str | None]:
    """The folder, and the checkpoint to resume from if there is one. The main process decides for all."""
    choice: list[Any] = [None]
    if is_main_process():
        try:
            choice = [_choose(cfg, given, resume)]
        except UserError as error:
            choice = [error]
    broadcast_object_list(choice)
    if isinstance(choice[0], UserError):
        raise choice[0]
    return choice[0]
