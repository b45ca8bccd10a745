"""Train a detector or a classifier."""

from argparse import ArgumentParser, Namespace

from r2mm.cli import shared


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "a file, or a name that `r2mm config` lists (default: what suits the data and the machine)"
    parser.add_argument("config", nargs="?", help=help_text)
    shared.add_run(parser, "default: a new folder under work_dirs")
    parser.add_argument("--resume", nargs="?", const=True, default=False, metavar="CHECKPOINT", help="continue a run")
    parser.add_argument("--load-from", metavar="CHECKPOINT", help="fine-tune these weights")
    shared.add_boxes(parser)
    shared.add_bands(parser, "all")
    parser.add_argument("--amp", action="store_true", help="mixed precision, even where the hardware gains nothing")
    shared.add_imports(parser)
    shared.add_device(parser)


def run(args: Namespace) -> None:
    with shared.lasting_imports():
        from r2mm.workflows.training import train

    train(**shared.keywords(args))
