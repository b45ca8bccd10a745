"""Report costs and equivariance, draw feature maps and heat maps, or plot runs' curves."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from r2mm.cli import shared


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "a checkpoint, a config or a timm name; or runs' folders"
    parser.add_argument("models", nargs="+", metavar="MODEL", help=help_text)
    parser.add_argument("--image", type=Path, help="draw its feature maps and heat maps (default: a generated scene)")
    parser.add_argument("--size", type=int, metavar="PIXELS", help="default: the model's input size")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new work_dirs/analysis")
    shared.add_options(parser)
    shared.add_imports(parser)


def run(args: Namespace) -> None:
    with shared.lasting_imports():
        from r2mm.evaluation.analysis.analyze import analyze
        from r2mm.inference.loading import import_user_modules

    import_user_modules(args.imports)
    analyze(args.models, args.image, args.size, args.out, shared.keywords(args)["cfg_options"] or {})
