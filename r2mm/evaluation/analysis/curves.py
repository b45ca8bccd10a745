"""Training curves, of one run or of several on one plot (the paper's Figures 7 and 8)."""

import json
from collections.abc import Sequence
from pathlib import Path

from r2mm.errors import UserError

HISTORY = "history.json"
_SHOWN = ("AP", "AP50", "top1", "top5")


def read_history(run: Path) -> list[dict[str, float]]:
    """One entry per epoch: its mean losses and, where it was validated, its scores."""
    if not (run / HISTORY).is_file():
        raise UserError(f"{run} is not a run's folder: it has no {HISTORY}")
    return json.loads((run / HISTORY).read_text(encoding="utf-8"))


def plot_curves(runs: Sequence[tuple[str, list[dict[str, float]]]], target: Path) -> None:
    """``runs`` pairs each name with its history."""
    from matplotlib.figure import Figure

    names, histories = zip(*runs, strict=True)
    keys = dict.fromkeys(key for history in histories for entry in history for key in entry)
    shown = [key for key in _SHOWN if key in keys] + [key for key in keys if key.startswith("loss")]
    shown = [key for key in shown if key != "loss" or len(shown) < 4]
    figure = Figure(figsize=(3.2 * len(shown), 3), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for history in histories:
            entries = [entry for entry in history if key in entry]
            axes.plot([e["epoch"] for e in entries], [e[key] for e in entries], marker=".", markersize=4)
        axes.set(title=key if key.startswith("loss") else f"{key} (val)", xlabel="epoch")
        axes.grid(alpha=0.3)
    if len(runs) > 1:
        for text in figure.axes[0].legend(figure.axes[0].lines, names).get_texts():
            text.set_parse_math(False)
    target.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(target, dpi=100)
