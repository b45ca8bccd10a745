"""Choose a run's folder, and hold it, so that nothing of the user's and no other run is overwritten."""

import ast
import re
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from mmengine import Config
from mmengine.dist import broadcast_object_list, is_main_process

from r2mm.errors import UserError
from r2mm.folders import earlier_folders, new_folder

LAST, BEST, CONFIG, HELD_OUT = "last.pth", "best.pth", "config.py", "held_out.txt"
CONFIG_HEADER = "# The resolved config of this run, written by r2mm.\n"
Choice = tuple[Path, Path | str | None]  # the folder, and the checkpoint to resume from


def data_folders(run: Path) -> set[Path]:
    """Those that a run's config names. It is read as text, never run."""
    text = (run / CONFIG).read_text(encoding="utf-8", errors="replace") if (run / CONFIG).is_file() else ""
    quoted = re.findall(r"""\bdata_root=\s*('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""", text)
    return {Path(ast.literal_eval(path)).resolve() for path in quoted}


def _folder(cfg: Config, data: str | None, given: str | Path | None, resume: str | bool) -> Path:
    source = Path(cfg.filename)
    if not given and isinstance(resume, str) and Path(resume).name == LAST and Path(resume).is_file():
        given = Path(resume).parent
    if not given and resume is True and source.name == CONFIG and (source.parent / LAST).is_file():
        given = source.parent
    folder = Path(given or cfg.get("work_dir") or Path("work_dirs") / source.stem)
    if data and folder.resolve().is_relative_to(Path(data).resolve()):
        raise UserError(f"the run would land inside {data}, which is never written to: give another --work-dir")
    if given:
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    # The latest start on this data, even if it was stopped before its first checkpoint.
    for run in earlier_folders(folder)[::-1] if resume is True else ():
        if Path(data).resolve() in data_folders(run) if data else (run / CONFIG).is_file():
            return run
    return new_folder(folder)


def _checkpoint(folder: Path, resume: str | bool) -> Path | str | None:
    last, config = folder / LAST, folder / CONFIG
    if config.exists() and not config.read_bytes().startswith(CONFIG_HEADER.strip().encode()):
        raise UserError(f"the run would replace your {config}: choose another --work-dir")
    if resume is True and last.is_file():
        return last
    continues = isinstance(resume, str) and Path(resume).resolve().parent == folder.resolve()
    if (last.exists() or (folder / BEST).exists()) and not continues:
        raise UserError(f"{folder} holds an earlier run: continue it with --resume, or choose another --work-dir")
    return resume if isinstance(resume, str) else None


class RunFolder:
    """The main process chooses for all, and holds a lock that the system frees if it dies."""

    def __init__(self, cfg: Config, data: str | None, given: str | Path | None, resume: str | bool) -> None:
        self._lock: BaseFileLock | None = None
        choice: list[Any] = [None]
        if is_main_process():
            try:
                choice = [self._take(_folder(cfg, data, given, resume), resume)]
            except UserError as error:
                self.release()
                choice = [error]
        broadcast_object_list(choice)
        if isinstance(choice[0], UserError):
            raise choice[0]
        self.path, self.checkpoint = choice[0]

    def _take(self, folder: Path, resume: str | bool) -> Choice:
        lock = FileLock(folder / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"another run is using {folder}: wait for it, or choose another --work-dir") from None
        self._lock = lock
        return folder, _checkpoint(folder, resume)

    def release(self) -> None:
        """A folder that nothing was written to goes too."""
        if lock := self._lock:
            self._lock, marker = None, Path(lock.lock_file)
            lock.release()
            if all(path == marker for path in marker.parent.iterdir()):
                marker.unlink(missing_ok=True)
                marker.parent.rmdir()
