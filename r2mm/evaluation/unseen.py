"""Where a run divided a folder itself, tell the images that it trained on from the rest, whatever has changed since."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from r2mm.checkpoints.card import ModelCard, digest, pack_fingerprints
from r2mm.data.copies import fingerprint
from r2mm.data.samples import LabelledImages
from r2mm.errors import UserError

HELD_OUT = "held_out.txt"


def _label_marks(data: Any, split: str) -> dict[int, int]:
    """By row. An image that was saved again still has its name and its boxes."""
    rows = zip(data.names(split), data.split(split), strict=True) if isinstance(data, LabelledImages) else ()
    return {
        row: fingerprint(name.rpartition(".")[0].encode(errors="replace") + sample.boxes.tobytes())
        for row, (name, sample) in enumerate(rows)
        if len(sample)
    }


def record_of_training(data: Any) -> str:
    """For the card's ``trained_on``."""
    return pack_fingerprints([*data.fingerprints("train"), *_label_marks(data, "train").values()])


def listed_as_held_out(card: ModelCard, run: Path) -> list[str]:
    """Empty unless the list in that folder is this model's."""
    names = (run / HELD_OUT).read_text(encoding="utf-8").splitlines() if (run / HELD_OUT).is_file() else []
    return names if digest(names) == card.held_out else []


def was_trained_on(data: Any, split: str, card: ModelCard, run: Path) -> np.ndarray:
    """For each image of the split. ``run`` is the checkpoint's folder."""
    if card.trained_on:
        seen, marks = card.was_trained_on(data.fingerprints(split)), _label_marks(data, split)
        seen[list(marks)] |= card.was_trained_on(marks.values())
        return seen
    # Without fingerprints, only the held-out images are known to be unseen.
    held_out = listed_as_held_out(card, run)
    with suppress(UserError):  # too little to divide, so no run was made on it
        if card.held_out and not held_out and digest(chosen := data.for_training().held_out) == card.held_out:
            held_out = chosen
    unseen = np.isin(data.names(split), held_out)
    return ~unseen & (2 * unseen.sum() > len(held_out))


def split_to_score(data: Any, name: str | None, default: str, card: ModelCard, run: Path) -> tuple[str, Any]:
    """In a folder that the run divided, ``train`` is what it trained on, and ``val`` is all the rest."""
    present = [split for split in ("train", "val") if len(data.splits.get(split, ()))]
    if card.held_out and len(present) == 1 and (seen := was_trained_on(data, present[0], card, run)).any():
        whole, parts = data.splits[present[0]], {"train": seen, "val": ~seen}
        divided = {split: data.take(whole, np.flatnonzero(rows).tolist()) for split, rows in parts.items()}
        data = replace(data, splits=data.splits | divided)
    if name:
        return name, data.split(name)
    name = next(split for split in (default, "test", "val", *data.splits) if len(data.splits.get(split, ())))
    if not card.held_out or name == default == "train":
        return name, data.split(name)
    if (seen := was_trained_on(data, name, card, run)).all():  # the folder may have been given splits since
        raise UserError(f"the model was trained on these images of {data.root}; --split {name} scores them anyway")
    return name, data.take(data.split(name), np.flatnonzero(~seen).tolist())
