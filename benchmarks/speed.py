"""Time r2mm against the paper's transcription and its peers: ``python -m benchmarks.speed``."""

import argparse
import itertools
import multiprocessing
import platform
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import networks
from benchmarks.networks import Case, Row
from benchmarks.timing import restart_with_fair_allocator
from r2mm.machine import choose_device, has_fast_bfloat16
from r2mm.text import table

NETWORK_PARTS = {"train": networks.training, "predict": networks.prediction, "export": networks.exported}
WORKFLOW_PARTS = ("epoch", "mosaic", "scoring", "commands")
# (batch, pixels) by device and part: the headline case first, then those that --all adds.
SHAPES = {
    "cpu": {"train": [(8, 320), (2, 640)], "predict": [(1, 640), (1, 320), (8, 320), (1, 1280)], "export": [(1, 640)]},
    "cuda": {"train": [(32, 640), (8, 320), (8, 1280)], "predict": [(1, 640), (32, 640), (1, 320), (8, 1280)]},
}
CROPS = (8, 192)  # what size t trains on


def network_rows(part: str, args: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    shapes = SHAPES[device.type].get(part, [])
    headline = shapes[: 2 if on_gpu and part == "predict" else 1]
    halves = [True] if on_gpu else [False, True] if has_fast_bfloat16(device) and part != "export" else [False]
    small = [CROPS] if part == "train" and not on_gpu else headline
    cases = [(size, shape, False) for size in args.sizes for shape in (small if size == "t" else headline)]
    if args.all and shapes:
        cases += [("n", shape, False) for shape in shapes[len(headline) :]]
        cases += [("n", (128 if on_gpu else 8, 224), True)]
    for (size, (batch, pixels), classifier), half in itertools.product(cases, halves):
        settings = (args.rounds, args.peers, classifier, args.classes, not args.no_autotune, args.clock)
        yield from NETWORK_PARTS[part](Case(device, size, batch, pixels, half, *settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*NETWORK_PARTS, *WORKFLOW_PARTS], help="default: all")
    parser.add_argument("--sizes", default="tn", help="any of t, n, s and m, as in nsm")
    parser.add_argument("--classes", type=int, default=80, help="of every detector")
    parser.add_argument("--all", action="store_true", help="add other batches, 320 to 1,280 px, and the classifier")
    parser.add_argument("--peers", type=Path, help="a folder that holds Ultralytics; see docs/results.md")
    parser.add_argument("--data", type=Path, help="a labelled folder such as BCCD (default: generated scenes)")
    parser.add_argument("--device")
    parser.add_argument("--no-autotune", action="store_true", help="skip cuDNN's trials, for all contenders")
    clocks = dict(dest="clock", action="store_const", const=time.process_time, default=time.perf_counter)
    parser.add_argument("--cpu-time", **clocks, help="for networks on a busy machine, under `taskset -c 0`")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    restart_with_fair_allocator()
    multiprocessing.set_forkserver_preload([networks.__name__])

    device = choose_device(args.device)
    torch.backends.cudnn.benchmark = not args.no_autotune
    cpu = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}")
    for part in args.parts or [*NETWORK_PARTS, *WORKFLOW_PARTS]:
        if part in NETWORK_PARTS:
            rows = network_rows(part, args, device)
        else:
            from benchmarks import workflows

            rows = getattr(workflows, part)(args.data, device, args.rounds)
        for name, figures in rows:
            ratios = [f"{value / figures['r2mm']:.2f}" for value in figures.values()] if "r2mm" in figures else None
            lines = [["", *figures], [name, *(f"{value:.4g}" for value in figures.values())]]
            print("\n" + table(lines + ([["  as a multiple of r2mm's", *ratios]] if ratios else [])), flush=True)


if __name__ == "__main__":
    main()
