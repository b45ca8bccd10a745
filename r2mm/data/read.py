"""Find out how a folder is laid out, and read it."""

from pathlib import Path

from r2mm.data.classification import ClassifiedImages, find_classified
from r2mm.data.formats.building import build_dataset
from r2mm.data.formats.coco import read_coco
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_images import read_label_images
from r2mm.data.formats.voc import read_voc
from r2mm.data.formats.yolo import read_yolo
from r2mm.data.samples import LabelledImages
from r2mm.errors import UserError

# In order of preference, each with the suffixes of the files that a user may name instead of the folder.
_LAYOUTS = {
    "coco": (read_coco, (".json",)),
    "voc": (read_voc, ()),
    "yolo": (read_yolo, (".yaml", ".yml")),
    "masks": (read_label_images, ()),
}
_NO_BOXES = "no COCO JSON, Pascal VOC XML or YOLO text labels"


def read_dataset(root: str | Path, box_type: str | None = None) -> LabelledImages:
    """Read and check a detection data set: its folder, its data.yaml, or one COCO JSON file."""
    folder, layouts = _open(root, box_type)
    if data := _find_labelled(folder, layouts):
        return data
    raise UserError(f"{root}: found {len(folder.images):,} images but {_NO_BOXES}")


def read_any(root: str | Path, box_type: str | None = None) -> LabelledImages | ClassifiedImages:
    """Detection data if the folder has boxes, or else classification data."""
    folder, layouts = _open(root, box_type)
    if data := _find_labelled(folder, layouts) or find_classified(folder):
        return data
    raise UserError(f"{root}: found {_NO_BOXES}, and no class folders, MNIST or CIFAR files")


def _open(root: str | Path, box_type: str | None = None) -> tuple[Folder, list[str]]:
    """The folder to read, and the layouts that it may be read in."""
    path = Path(root).expanduser()
    if not path.is_file():
        return Folder(path, box_type), list(_LAYOUTS)
    for layout, (_, suffixes) in _LAYOUTS.items():
        if path.suffix.lower() in suffixes:
            folder = Folder(path.parent, box_type)
            chosen = str(folder.root / path.name)
            if layout == "coco" and not folder.images:  # as in annotations/ beside the images
                folder = Folder(folder.root.parent, box_type)
            for other in folder.ending_in(*suffixes):
                if other != chosen:
                    del folder.files[other]
            return folder, [layout]
    raise UserError(f"{root}: give the data set's folder, its data.yaml or a COCO JSON file")


def _find_labelled(folder: Folder, layouts: list[str]) -> LabelledImages | None:
    for layout in layouts:
        if contents := _LAYOUTS[layout][0](folder):
            for other in {"coco": (".xml", ".yaml"), "voc": (".yaml",)}.get(layout, ()):
                for path in folder.ending_in(other):
                    folder.note(f"{other} files that were not read, as the labels are {layout.upper()}", path)
            return build_dataset(folder, layout, contents)
    return None
