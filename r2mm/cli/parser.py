"""The commands' arguments."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any

from r2mm import __version__
from r2mm.cli import commands

MODEL = "a checkpoint, an ONNX export, a URL, or the name of shipped weights"


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: a CUDA GPU where there is one)")


def _add_options(parser: ArgumentParser) -> None:
    help_text = "override the config, as in train_cfg.max_epochs=20"
    parser.add_argument("--cfg-options", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=help_text)


def _add_run(parser: ArgumentParser, work_dir: str) -> None:
    parser.add_argument("--data", metavar="DIR", help="a labelled folder, in place of the config's data")
    parser.add_argument("--work-dir", metavar="DIR", help=work_dir)
    _add_options(parser)
    _add_device(parser)
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--local_rank", "--local-rank", help=SUPPRESS)


def _add_runtime(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--runtime",
        choices=["torch", "openvino", "onnxruntime"],
        help="for ONNX, by default the one that suits the CPU",
    )
    help_text = "16-bit numbers (default: on a GPU, unless the model is exact)"
    parser.add_argument("--half", "--amp", action=BooleanOptionalAction, help=help_text)


def build_parser() -> ArgumentParser:
    root = ArgumentParser("r2mm", description="Rotation-equivariant detection and classification.")
    root.add_argument("--version", action="version", version=__version__)
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Any) -> ArgumentParser:
        parser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        return parser

    parser = command(commands.demo)
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="default: work_dirs/demo")
    _add_options(parser)
    _add_device(parser)

    parser = command(commands.train)
    parser.add_argument("config", help="a config file, or a name that `r2mm config` lists, such as sbdet_n")
    parser.add_argument("--resume", nargs="?", const=True, default=False, metavar="CHECKPOINT", help="continue a run")
    parser.add_argument("--amp", action="store_true", help="mixed precision, even where the hardware gains nothing")
    parser.add_argument("--load-from", metavar="CHECKPOINT", help="fine-tune these weights")
    _add_run(parser, "default: a new folder under work_dirs")

    parser = command(commands.test)
    parser.add_argument("config", nargs="?", help="may be left out, given --data")
    parser.add_argument("checkpoint", help=MODEL)
    parser.add_argument("--split", help="train, val or test (default: test, or val if there is none)")
    parser.add_argument("--rotations", action="store_true", help="also score at each quarter turn and at 45°")
    _add_run(parser, "where metrics.json goes (default: beside the checkpoint)")
    _add_runtime(parser)

    parser = command(commands.predict)
    parser.add_argument("checkpoint", help=MODEL)
    parser.add_argument("input", type=Path, help="an image, a folder or a video")
    parser.add_argument("--out", "--work-dir", type=Path, metavar="DIR", help="default: a new folder, predictions")
    parser.add_argument("--min-score", type=float, default=0.25, metavar="SCORE", help="default: %(default)s")
    parser.add_argument("--no-draw", action="store_true", help="write no pictures")
    _add_device(parser)
    _add_runtime(parser)

    parser = command(commands.export)
    parser.add_argument("checkpoint")
    parser.add_argument("--format", nargs="+", choices=["onnx", "pt2", "safetensors"], help="default: onnx and pt2")
    parser.add_argument("--out", type=Path, help="a file, or a folder (default: beside the checkpoint)")

    parser = command(commands.data)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the pictures (default: a new work_dirs/data)")
    parser.add_argument("--download", metavar="NAME", help="first fetch bccd, voc, coco, cifar10, cifar100 or mnist")

    parser = command(commands.analyze)
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a checkpoint, a config or a timm name; or runs' folders"
    )
    parser.add_argument("--image", type=Path, help="draw its feature maps and heat maps (default: a generated scene)")
    parser.add_argument("--size", type=int, metavar="PIXELS", help="default: the model's input size")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new work_dirs/analysis")
    _add_options(parser)

    parser = command(commands.config)
    parser.add_argument("name", nargs="?", help="leave it out to list them")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: NAME.py")
    return root
