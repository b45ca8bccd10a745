"""Choose a run's folder, and hold it, so that nothing of the user's and no other run is overwritten."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from mmengine import Config
from mmengine.dist import broadcast_object_list, is_main_process

from r2mm.checkpoints.files import write_text
from r2mm.errors import UserError
from r2mm.folders import earlier_folders, new_folder
from r2mm.openmmlab.configs import datasets_of, dotted

LAST, BEST, CONFIG = "last.pth", "best.pth", "config.py"
LOCK, REQUEST = ".lock", ".request.json"  # the second has the data and the settings that the run was started with
CONFIG_HEADER = "# The resolved config of this run, written by r2mm.\n"


def is_a_run(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(CONFIG_HEADER.strip().encode())


def _config_text(run: Path) -> str:
    """It is read as text, never run."""
    return (run / CONFIG).read_text(encoding="utf-8", errors="replace") if is_a_run(run) else ""


def data_folders(run: Path) -> set[Path]:
    """Those that a run's config names."""
    quoted = re.findall(r"""\bdata_root=\s*('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""", _config_text(run))
    return {Path(ast.literal_eval(path)).resolve() for path in quoted}


def planned_epochs(run: Path) -> int | None:
    stated = re.search(r"^train_cfg = dict\([^)]*\bmax_epochs=(\d+)", _config_text(run), re.MULTILINE)
    return int(stated[1]) if stated else None


def data_folder(cfg: Config) -> Path:
    return Path(datasets_of(cfg)["train"].get("data_root") or "").expanduser().resolve()


def _request(cfg: Config) -> dict[str, Any]:
    settings = [f"{key}={value!r}" for key, value in dotted(cfg.to_dict()).items() if not key.endswith("data_root")]
    return dict(data=str(data_folder(cfg)), settings=settings)


def _run_to_resume(base: Path, request: dict[str, Any]) -> Path | None:
    """Of the starts on this data, the latest of those whose settings are nearest, even if it has no checkpoint."""
    differences = {}
    for run in earlier_folders(base)[::-1]:
        earlier = json.loads((run / REQUEST).read_bytes()) if (run / REQUEST).is_file() else {}
        if request["data"] in {earlier.get("data"), *map(str, data_folders(run))}:
            differences[run] = len(set(request["settings"]) ^ set(earlier.get("settings", ())))
    return min(differences, key=differences.__getitem__, default=None)


def _folder(cfg: Config, data: str | None, given: str | Path | None, resume: str | bool) -> Path:
    source = Path(cfg.filename)
    own = source.parent.resolve() if source.name == CONFIG and is_a_run(source.parent) else None
    if not given and isinstance(resume, str) and Path(resume).name == LAST and Path(resume).is_file():
        given = Path(resume).parent
    if not given and resume is True:
        given = own
    folder = Path(given or own or cfg.get("work_dir") or Path("work_dirs") / source.stem).expanduser()
    if data and folder.resolve().is_relative_to(Path(data).resolve()):
        raise UserError(f"the run would land inside {data}, which is never written to: give another --work-dir")
    if given:
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    return (resume is True and _run_to_resume(folder, _request(cfg))) or new_folder(folder)


def _checkpoint(folder: Path, resume: str | bool) -> Path | str | None:
    last, config = folder / LAST, folder / CONFIG
    if config.exists() and not is_a_run(folder):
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
                self._hold(folder := _folder(cfg, data, given, resume))
                choice = [(folder, checkpoint := _checkpoint(folder, resume))]
                if not (checkpoint and (folder / LAST).exists()):
                    write_text(folder / REQUEST, json.dumps(_request(cfg)))
            except (UserError, OSError) as error:
                self.release()
                choice = [error]
        broadcast_object_list(choice)
        if isinstance(choice[0], Exception):
            raise choice[0]
        self.path, self.checkpoint = choice[0]  # the one to resume from, if any

    def _hold(self, folder: Path) -> None:
        lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"another run is using {folder}: wait for it, or choose another --work-dir") from None
        self._lock = lock

    def release(self) -> None:
        """A folder that nothing was written to goes too."""
        if lock := self._lock:
            self._lock, folder = None, Path(lock.lock_file).parent
            lock.release()
            if {path.name for path in folder.iterdir()} <= {LOCK, REQUEST}:
                for name in (LOCK, REQUEST):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()
