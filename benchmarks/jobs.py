"""What studies and races share: their flags, their data, and runs that each have a process and a folder."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmengine import DictAction

RESULT = "result.json"


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str], out: str) -> None:
    parser.add_argument("name", choices=names)
    parser.add_argument("--data", type=Path, required=True, help="the public data set")
    parser.add_argument("--out", type=Path, help=f"default: {out}/NAME")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--peers", type=Path, help="Ultralytics' folder; without it, its models are left out")
    parser.add_argument(
        "--cfg-options", nargs="+", action=DictAction, default={}, metavar="KEY=VALUE", help="for every run"
    )
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)


def prepare_data(args: argparse.Namespace, prepare: Callable[[Path, Path], None] | None) -> None:
    if prepare:
        public, args.data = args.data, args.out / "data"
        if not (args.data / "test" / "annotations.json").exists():
            prepare(public, args.data)


def run_folder(out: Path, model: str, seed: int) -> Path:
    return out / f"{model.lower().replace(' ', '_').replace(',', '')}_seed{seed}"


def run_all(module: str, runs: Iterable[tuple[str, int]], args: argparse.Namespace, **environment: str) -> int:
    """Start ``module`` with ``--one MODEL SEED`` for each run that has no result. Gives the exit status."""

    def start(run: tuple[str, int]) -> int:
        model, seed = run
        if ((folder := run_folder(args.out, model, seed)) / RESULT).exists():
            return 0
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "output.txt").open("a") as log:
            command = [sys.executable, "-m", module, *sys.argv[1:], "--one", model, str(seed)]
            status = subprocess.call(command, stdout=log, stderr=log, env=os.environ | environment)
        print(f"{model}, seed {seed}: {f'failed; see {log.name}' if status else 'done'}", flush=True)
        return status

    with ThreadPoolExecutor(args.jobs) as pool:
        return int(any(list(pool.map(start, runs))))
