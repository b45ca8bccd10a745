"""Naming the label formats that are not read, so that their images are not taken for class folders."""

import re
from collections import Counter
from pathlib import Path

from r2mm.data.formats.files import read_start
from r2mm.data.formats.folder import Folder
from r2mm.errors import UserError

_BY_START = {
    ".txt": {
        "KITTI": r"\A[A-Za-z_]\S*([ \t]+-?[\d.]+){14}",
        "MOT's tracks": r"\A(-?[\d.]+,){8,9}-?[\d.]+[ \t]*[\r\n]",
        "VisDrone": r"\A(-?\d+,){7}\d+,?[ \t]*(\r|\n|\Z)",
        "ICDAR's text boxes": r"\A(-?\d+,){8}",
    },
    ".xml": {
        "HRSC2016's XML": "<HRSC_Image",
        "FAIR1M's XML": "<possibleresult",
        "DIOR-R's XML": "<x_left_top",
        "LabelMe 3's XML": r"<polygon>[\s\S]*<pt>",
        "ImageScope's or ASAP's XML": "<ASAP_Annotations|<Annotations[ >]",
        "dlib's XML": r"<dataset>[\s\S]*<box ",
    },
    ".json": {
        "VGG Image Annotator's JSON": '"shape_attributes"|"_via_',
        "Supervisely's JSON": '"classTitle"|"geometryType"',
        "Create ML's JSON": r'"coordinates"\s*:\s*\{',
        "Datumaro's JSON": r'"items"\s*:[\s\S]*"label_id"',
        "BDD100K's JSON": '"box2d"',
        "VoTT's JSON": '"boundingBox"',
        "Cityscapes' JSON": '"imgHeight"',
        "JSON of an unknown kind": '"(bbox|bboxes|boxes|bndbox|bounding_box|polygon|polygons|segmentation)"',
    },
    ".csv": {
        "Open Images' CSV": r"\AImageID,.*LabelName.*XMin",
        "a CSV of run lengths": r"\A.*(EncodedPixels|\brle\b)",
        "VGG Image Annotator's CSV": "region_shape_attributes",
        "Label Studio's CSV": "original_width",
        "a CSV without the columns filename, xmin, ymin, xmax, ymax": r"(?i)\A.*(x_?min|bbox|\bx1\b|geometry)"
        r"|\A[^,\n]+\.(jpe?g|png|tiff?)(,[\d.]+){4}",
    },
}
_BY_ENDING = {
    "Cellpose's _seg.npy (save the masks as PNG or TIFF)": ("_seg.npy",),
    "ImageJ's ROIs": (".roi", "roiset.zip"),
    "a QuPath project (export the objects as GeoJSON)": (".qpdata", ".qpproj"),
    "a Shapefile (save it as GeoJSON)": (".shp",),
    "a GeoPackage (save it as GeoJSON)": (".gpkg",),
}
# These lie beside class folders too, so they are named only when nothing else is found.
_BY_COMMON_ENDING = {
    "KML": (".kml", ".kmz"),
    "TFRecord": (".tfrecord", ".record"),
    "JSON Lines": (".jsonl", ".ndjson", ".odgt", ".manifest"),
    "Parquet": (".parquet",),
    "MATLAB's .mat": (".mat",),
    "HDF5": (".h5", ".hdf5"),
    "a spreadsheet (save it as CSV)": (".xlsx", ".xls", ".ods"),
    "CIFAR's Python version (use the binary one)": ("batches.meta",),
    "an archive (unpack it)": (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar"),
}
_LOOKED_AT = 20  # files with each suffix


def format_of_text(suffix: str, text: str) -> str | None:
    return next((name for name, pattern in _BY_START.get(suffix, {}).items() if re.search(pattern, text)), None)


def refuse_unread(folder: Folder, is_last_resort: bool = False) -> None:
    """Refuse a folder that has labels in a format that is known, but not read."""
    seen = Counter[str]()
    for path in folder.files:
        lower = path.lower()
        endings = _BY_COMMON_ENDING if is_last_resort else {}
        name = next((name for name, ends in (_BY_ENDING | endings).items() if lower.endswith(ends)), None)
        if not name and (suffix := Path(lower).suffix) in _BY_START and seen[suffix] < _LOOKED_AT:
            seen[suffix] += bool(text := read_start(path).lstrip())
            name = format_of_text(suffix, text)
        if name:
            raise UserError(
                f"{path} looks like {name}, which is not read; labels may be COCO, VOC, YOLO, DOTA, CVAT, LabelMe, "
                "Label Studio, CSV, GeoJSON or label images"
            )
