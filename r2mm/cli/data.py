"""Report a data set's splits, classes, box sizes and problems, and draw samples."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from r2mm.cli import shared
from r2mm.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the pictures (default: a new work_dirs/data)")
    parser.add_argument("--download", metavar="NAME", help="first fetch bccd, voc, coco, cifar10, cifar100 or mnist")
    shared.add_boxes(parser)
    shared.add_bands(parser, "all")


def run(args: Namespace) -> None:
    if args.bands and args.json and not args.out:
        raise UserError("--bands is for the pictures, which --json draws only with --out DIR")
    with shared.lasting_imports():
        from r2mm.data import download, read, report

    labelled = read.read_any(
        download.download(args.download, args.folder) if args.download else args.folder, args.boxes
    )
    summary = report.summarize(labelled)
    print(json.dumps(summary, indent=1)) if args.json else report.print_summary(summary)
    if args.out or not args.json:
        from r2mm.workflows.preview import draw_samples

        written = draw_samples(labelled, args.out, args.bands)
        if not args.json:
            print(f"\ndrew {' and '.join(map(str, written))}")
