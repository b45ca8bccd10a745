"""The ``r2mm`` command. Nothing heavy is imported until the arguments are known to be right."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from r2mm import __version__
from r2mm.cli import analyze, config, data, demo, export, predict, test, train
from r2mm.errors import UserError
from r2mm.text import printable

_EXTRAS: dict[str, tuple[str, ...]] = {
    "mmdet": ("mmengine", "mmcv", "mmdet", "cv2", "pkg_resources", "hotcoco", "rich", "matplotlib", "defusedxml"),
    "export": ("onnx", "onnxruntime", "openvino"),
}
_EXTRAS["mmdet"] += ("tifffile", "imagecodecs", "rasterio", "pyproj", "simplejpeg", "jinja2", "scipy")


def build_parser() -> ArgumentParser:
    """Each command is a module, whose docstring is its help."""
    root = ArgumentParser("r2mm", description="Rotation-equivariant detection and classification.")
    root.add_argument("--version", action="version", version=__version__)
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in (demo, data, train, test, predict, export, analyze, config):
        name = command.__name__.rpartition(".")[2]
        parser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        parser.set_defaults(run=command.run)
        command.add_arguments(parser)
    return root


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    try:
        return args.run(args) or 0
    except (UserError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        if not (extras := [extra for extra, modules in _EXTRAS.items() if missing in modules]):
            raise
        message = f"this needs {missing}: install r2mm with its [{extras[0]}] extra"
    except KeyboardInterrupt:
        print(
            "\ninterrupted" + ("; --resume continues from last.pth" if args.command == "train" else ""), file=sys.stderr
        )
        return 130
    print(f"r2mm {args.command}: error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return 1
