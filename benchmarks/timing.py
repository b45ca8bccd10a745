"""Fair timing: contenders take turns, so that all meet the same drift, and medians are reported."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch

ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
TURN = 0.25  # seconds for which a quick contender repeats its work
PAUSE = 0.05  # seconds, in which the last contender's threads stop spinning

Work = Callable[[], object]
Clock = Callable[[], float]
_own_work: Work


def restart_with_fair_allocator() -> None:
    """Page faults from glibc's default settings hurt the baseline most, so no contender pays them."""
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ALLOCATOR)


def _seconds(work: Work, clock: Clock) -> float:
    start = clock()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return clock() - start


def interleaved(
    contenders: Mapping[str, Work], rounds: int, warm_up: int = 1, clock: Clock = time.perf_counter
) -> dict[str, float]:
    """Each contender's median time in seconds, in this process."""
    times = [[_seconds(work, clock) for work in contenders.values()] for _ in range(warm_up + rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*times[warm_up:], strict=True)), strict=True))


def _prepare(make_work: Callable[[], Work], warm_up: int) -> None:
    global _own_work
    _own_work = make_work()
    for _ in range(warm_up):
        _own_work()


def _take_turn(clock: Clock) -> list[float]:
    time.sleep(PAUSE)
    times = [_seconds(_own_work, clock)]
    while sum(times) < TURN:
        times.append(_seconds(_own_work, clock))
    return times


def isolated(
    makers: Mapping[str, Callable[[], Work]], rounds: int, warm_up: int = 1, clock: Clock = time.perf_counter
) -> dict[str, float]:
    """The same, with each contender's work made and run in a process of its own."""
    context, times = multiprocessing.get_context("forkserver"), {name: list[float]() for name in makers}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in makers}
        for name, process in processes.items():
            process.submit(_prepare, makers[name], warm_up).result()
        for _ in range(rounds):
            for name, process in processes.items():
                times[name] += process.submit(_take_turn, clock).result()
    return {name: statistics.median(values) for name, values in times.items()}
