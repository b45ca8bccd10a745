"""GeoJSON polygons: on the map, over georeferenced images, or in pixels, as QuPath writes them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from r2mm.data.class_names import class_name
from r2mm.data.formats.annotations import NO_AREA, UNNAMED, Annotation, Contents
from r2mm.data.formats.files import blamed_on, read_json
from r2mm.data.formats.folder import Folder
from r2mm.data.formats.label_files import divide, find_images, read_lists
from r2mm.data.formats.layers import Layer, Maps
from r2mm.data.images import open_image
from r2mm.errors import UserError

_CLASS_KEYS = ("classification", "class", "label", "class_name", "classname", "category")


def read_geojson(folder: Folder) -> Contents | None:
    """A file labels the image of its name, or else the images that it lies on."""
    layers = {path: layer for path in folder.ending_in(".geojson", ".json") if (layer := _read_layer(folder, path))}
    if not layers:
        return None
    folder.claim(layers)
    images = find_images(folder, layers)
    annotations = [Annotation(image, path, layers[path].boxes_on(open_image(image))) for path, image in images.items()]
    unpaired = [layer for path, layer in layers.items() if path not in images]
    placed: dict[str, Annotation] = {}
    labelled = {annotation.image for annotation in annotations}
    others = [image for image in folder.images if image not in labelled]
    maps = Maps(others if unpaired else [])
    for layer in unpaired:
        found = maps.boxes_of(layer)
        if not found and len(folder.images) == len(unpaired) == len(others) == 1:  # they can only mean each other
            found = {others[0]: layer.boxes_on(open_image(others[0]))}
        if not found:
            folder.note("GeoJSON files that have no image's name and lie on no image, left out", layer.path)
        for image, boxes in found.items():
            if (earlier := placed.setdefault(image, Annotation(image, layer.path, boxes))).boxes != boxes:
                raise UserError(f"{image} lies under both {earlier.source} and {layer.path}; merge them, or keep one")
    listings = read_lists(folder)
    if listings:
        return Contents([], divide(folder, [*annotations, *placed.values()], listings))
    splits = divide(folder.without(placed), annotations, []) if annotations else {}
    for image, annotation in placed.items():
        splits.setdefault(folder.split_of(image) or folder.split_named_by(annotation.source), []).append(annotation)
    return Contents([], splits)


def _read_layer(folder: Folder, path: str) -> Layer | None:
    document = read_json(path, *(("Feature", "FeatureCollection") if path.lower().endswith(".json") else ()))
    is_collection = isinstance(document, dict) and "features" in document
    features = document["features"] if is_collection else document if isinstance(document, list) else [document]
    if path.lower().endswith(".json") and not (
        document.get("type") == "FeatureCollection" if is_collection else features and _is_feature(features[0])
    ):
        return None
    with blamed_on(path, "GeoJSON"):
        objects = []
        for feature in features:
            properties = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
            if rings := [np.array(ring, float)[:, :2] for ring in _outer_rings(feature["geometry"])]:
                objects.append((_class_of(properties), np.concatenate(rings), properties))
            else:
                folder.note(NO_AREA, path)
        if not all(np.isfinite(points).all() for _, points, _ in objects):
            raise ValueError("a coordinate is not finite")
        crs = str(document["crs"]["properties"]["name"]) if is_collection and document.get("crs") else None
    objects = _without_regions(folder, objects, path)
    if unnamed := sum(name is None for name, *_ in objects):
        folder.note(f"features with no `class` or `label` property, each an {UNNAMED!r}", path, unnamed)
    is_qupath = any("objecttype" in properties and "class" not in properties for *_, properties in objects)
    return Layer(path, [name or UNNAMED for name, *_ in objects], [points for _, points, _ in objects], crs, is_qupath)


def _is_feature(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") == "Feature"


def _outer_rings(geometry: dict[str, Any] | None) -> Iterator[list]:
    kind = geometry and geometry["type"]
    if geometry and kind == "GeometryCollection":
        yield from (ring for part in geometry["geometries"] for ring in _outer_rings(part))
    elif geometry and kind in ("Polygon", "MultiPolygon"):
        polygons = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
        yield from (polygon[0] for polygon in polygons if polygon and polygon[0])


def _class_of(properties: dict[str, Any]) -> str | None:
    value = next((properties[key] for key in _CLASS_KEYS if properties.get(key) not in (None, "")), None)
    if isinstance(value, dict):  # QuPath's, where a derived class has several names
        value = value.get("name") or ": ".join(value.get("names", []))
    return None if value is None else class_name(str(value)) or None


def _without_regions(folder: Folder, objects: list[tuple], path: str) -> list[tuple]:
    """In QuPath, cells are detected within an annotation, which is no object itself."""
    cells = [points[0] for _, points, more in objects if more.get("objecttype") in ("cell", "detection")]
    if not cells:
        return objects
    places, kept = np.array(cells), []
    for name, points, more in objects:
        is_annotation = more.get("objecttype") in ("annotation", "tmaCore")
        if is_annotation and ((places > points.min(0)) & (places < points.max(0))).all(1).sum() > 1:
            folder.note("QuPath annotations that hold detections, left out", path)
        else:
            kept.append((name, points, more))
    return kept
