"""The flags that several commands have, and how they are read."""

import gc
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from r2mm.errors import UserError

MODEL = "a checkpoint, an ONNX export, a URL, or the name of shipped weights"


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Searching torch's objects for garbage, as they are made and at exit, is a third of a short command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keywords(args: Namespace) -> dict[str, Any]:
    """A command's flags, as its Python function takes them."""
    flags = {name: value for name, value in vars(args).items() if name not in ("command", "run", "local_rank")}
    if flags.get("cfg_options"):
        from mmengine import DictAction

        if malformed := [option for option in args.cfg_options if "=" not in option]:
            raise UserError(f"--cfg-options takes KEY=VALUE, not {malformed[0]!r}")
        DictAction([], "cfg_options")(None, parsed := Namespace(), args.cfg_options)  # type: ignore[arg-type]
        flags["cfg_options"] = parsed.cfg_options
    return flags


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: a CUDA GPU where there is one)")


def add_options(parser: ArgumentParser) -> None:
    help_text = "override the config, as in train_cfg.max_epochs=20"
    parser.add_argument("--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help=help_text)


def add_imports(parser: ArgumentParser) -> None:
    help_text = "a module that registers your own parts; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=help_text)


def add_boxes(parser: ArgumentParser, default: str = "as the labels are") -> None:
    parser.add_argument("--boxes", choices=["upright", "oriented"], help=f"default: {default}")


def add_bands(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--bands", metavar="3,2,1", help=f"the bands to take, counted from 1 (default: {default})")


def add_run(parser: ArgumentParser, work_dir: str) -> None:
    parser.add_argument("--data", metavar="DIR", help="a labelled folder, in place of the config's data")
    parser.add_argument("--work-dir", metavar="DIR", help=work_dir)
    add_options(parser)
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--local_rank", "--local-rank", help=SUPPRESS)


def add_predictor(parser: ArgumentParser) -> None:
    parser.add_argument("--min-score", type=float, metavar="SCORE", help="default: as fitted for each class, or 0.25")
    parser.add_argument("--iou", type=float, help="the overlap above which two boxes are one (default: as fitted)")
    parser.add_argument(
        "--scale", type=float, help="the network's pixels for each of the image's (default: worked out)"
    )
    add_bands(parser, "as in training")
    add_imports(parser)
    add_device(parser)
    runtimes = ["torch", "openvino", "onnxruntime"]
    parser.add_argument("--runtime", choices=runtimes, help="for ONNX, by default onnxruntime, or openvino with --half")
    help_text = "16-bit numbers (default: on a GPU, unless the model is exact)"
    parser.add_argument("--half", "--amp", action=BooleanOptionalAction, help=help_text)
