"""List the packaged configs, or write an editable, self-contained copy of one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from r2mm.cli import shared


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="leave it out to list them")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: NAME.py")


def run(args: Namespace) -> None:
    with shared.lasting_imports():
        from r2mm.openmmlab.configs import copy_config, list_configs

    print(f"wrote {copy_config(args.name, args.out)}" if args.name else list_configs())
