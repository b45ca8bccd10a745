"""Splits for the layouts with one label file for each image: VOC and YOLO."""

from collections import defaultdict
from collections.abc import Iterable

from r2mm.data.formats.annotations import NO_IMAGE, Annotation
from r2mm.data.formats.folder import Folder, name_of, parent_of, read_lines, stem_of
from r2mm.data.samples import split_named
from r2mm.errors import UserError

Listing = tuple[str | None, str, list[str]]  # split, the file or folder that says so, images


def image_of(folder: Folder, label_file: str, name: str) -> str | None:
    """The image called `name` that goes with a label file: never a namesake in another split."""
    image = folder.find_image(name, label_file)
    return image if image and len({folder.split_of(image), folder.split_of(label_file)} - {None}) < 2 else None


def find_lists(folder: Folder) -> dict[str, str | None]:
    """Files such as train.txt, each with its split. CVAT calls a list of everything default.txt."""
    return {
        path: split_named(stem_of(path))
        for path in folder.ending_in(".txt")
        if (split_named(stem_of(path)) or stem_of(path) == "default")
        and not parent_of(path).endswith(("Segmentation", "Layout", "Action"))  # VOC's other tasks
        and not image_of(folder, path, name_of(path))  # test.txt may hold the labels of test.jpg
    }


def read_list(folder: Folder, path: str, split: str | None) -> Listing:
    images = []
    for line in read_lines(path):
        if image := folder.find_image(line, path, split):
            images.append(image)
        else:
            folder.note(NO_IMAGE, line)
    return split, path, images


def divide(
    folder: Folder, annotations: Iterable[Annotation], listings: list[Listing]
) -> dict[str | None, list[Annotation]]:
    """Annotations by split: as listed, or else by folder. Images among labelled ones are background."""
    by_image: dict[str, Annotation] = {}
    for annotation in annotations:
        if (other := by_image.setdefault(annotation.image, annotation)).boxes != annotation.boxes:
            raise UserError(f"{annotation.image} has two label files: {other.source} and {annotation.source}")
    if not listings:
        by_folder = defaultdict(list)
        for image in {**folder.images, **by_image}:
            labels = by_image[image].source if image in by_image else image
            by_folder[folder.split_of(image) or folder.split_of(labels), parent_of(image)].append(image)
        listings = [(split, parent, images) for (split, parent), images in by_folder.items()]
    splits = defaultdict(list)
    for split, source, images in listings:
        if not any(image in by_image for image in images):
            folder.note("folders or lists with no labels at all, left out", source)
            continue
        for image in images:
            if image not in by_image:
                folder.note("images with no label file, taken to show no object", image)
            splits[split].append(by_image.get(image) or Annotation(image, source))
    return splits
