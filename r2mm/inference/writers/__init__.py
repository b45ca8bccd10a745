"""What ``r2mm predict`` writes: one file for each format."""

from r2mm.inference.writers.base import LabelWriter
from r2mm.inference.writers.coco import CocoWriter
from r2mm.inference.writers.dota import DotaWriter
from r2mm.inference.writers.geojson import GeoJsonWriter
from r2mm.inference.writers.labelstudio import LabelStudioWriter
from r2mm.inference.writers.yolo import YoloWriter

FORMATS: dict[str, type[LabelWriter]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "dota": DotaWriter,
    "labelstudio": LabelStudioWriter,
    "geojson": GeoJsonWriter,
}
