"""Train a detector on generated scenes, score it and draw its detections."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from r2mm.cli import shared


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="default: work_dirs/demo")
    shared.add_boxes(parser, "upright")
    shared.add_options(parser)
    shared.add_device(parser)


def run(args: Namespace) -> None:
    with shared.lasting_imports():
        from r2mm.workflows.demo import demo

    demo(**shared.keywords(args))
