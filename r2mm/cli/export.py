"""Write ONNX, a torch.export program or safetensors, checked against PyTorch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from r2mm.cli import shared


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint")
    parser.add_argument("--format", nargs="+", choices=["onnx", "pt2", "safetensors"], help="default: onnx and pt2")
    parser.add_argument("--out", type=Path, help="a file, or a folder (default: beside the checkpoint)")
    shared.add_imports(parser)


def run(args: Namespace) -> None:
    with shared.lasting_imports():
        from r2mm.inference.export import export

    export(**shared.keywords(args))
