"""Draws equivariance.png: `python docs/pictures/equivariance.py`."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from r2mm.data.scenes import draw_scene
from r2mm.layers import turn
from r2mm.models.detector import sbdet

MODELS = {"relaxed": {}, "strict": dict(equivariance="strict"), "exact": dict(exact=True)}
image = draw_scene(np.random.default_rng(1), 256)[0]
images = torch.from_numpy(image).permute(2, 0, 1)[None] / 255
figure = Figure(figsize=(9, 6.6), layout="constrained")
grid = figure.subplots(3, 4, subplot_kw=dict(xticks=[], yticks=[]))
for cells, (name, options) in zip(grid, MODELS.items(), strict=True):
    torch.manual_seed(0)
    stem = torch.nn.Sequential((backbone := sbdet(**options).backbone).stem, backbone.stages[0]).requires_grad_(False)
    upright, back = stem(images)[0], turn(stem(turn(images, 1)), -1, 4)[0]
    error, scale = (upright - back).norm(dim=0), upright.norm(dim=0).max()
    cells[0].imshow(image)
    cells[0].set_ylabel(name, fontsize=14)
    for cell, values in zip(cells[1:], (upright.norm(dim=0), back.norm(dim=0), error), strict=True):
        cell.imshow(values, vmin=0, vmax=scale, cmap="magma")
    cells[3].set_xlabel(f"relative error {error.norm() / upright.norm():.1g}")
titles = ("image", "its features", "the turned image's,\nturned back", "difference")
for cell, title in zip(grid[0], titles, strict=True):
    cell.set_title(title)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
