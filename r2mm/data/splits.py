"""Which split a name means, and which images are held out where none is for validation."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout"), "test"),
    "trainval": "trainval",
}
# Words that stand beside a split's name in exports: obj_train_data, val_images, test-set.
FILLER_WORDS = {"obj", "data", "dataset", "set", "image", "images", "img", "imgs", "labels", "annotations", "list"}
_GLUED = re.compile("(?:{0})?({1})(?:{0})?".format("|".join([*FILLER_WORDS, "mini", "dev"]), "|".join(_SPLIT_WORDS)))


@lru_cache(maxsize=4096)
def split_named(name: str, strict: bool = True) -> str | None:
    """The split that a name such as `valid`, `train2017` or `TestData` means. Unless strict, `cells_test` too."""
    for spelling in (name, re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)):
        words = [word for word in re.findall(r"[^\W\d_]+", spelling.lower()) if word not in FILLER_WORDS]
        splits = {_SPLIT_WORDS[match[1]] for match in map(_GLUED.fullmatch, words) if match}
        if splits == {"val", "test"}:
            splits = {"val"}
        if len(splits) == 1 and (len(words) == 1 or not strict):
            return splits.pop()
    return None


def choose_held_out(names: Sequence[str], groups: Sequence[int], count: int) -> set[int]:
    """Indices of `count` items, the same share of each group, chosen by a hash of their names."""
    hashes = [hashlib.sha256(unicodedata.normalize("NFC", name).encode(errors="replace")).digest() for name in names]
    sizes, seen = Counter(groups), Counter[int]()
    priority = {}
    for index in sorted(range(len(names)), key=hashes.__getitem__):
        group = groups[index]
        seen[group] += 1
        last_of_group = seen[group] == sizes[group]  # training needs at least one
        priority[index] = (last_of_group, (seen[group] - 0.5) / sizes[group])
    return set(sorted(priority, key=priority.__getitem__)[:count])
