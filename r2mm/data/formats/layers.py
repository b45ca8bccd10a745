"""Putting a layer of polygons onto images, when it may not say which coordinates it is in."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from r2mm.data.formats.annotations import Box
from r2mm.data.images import LONLAT, Georeference, Raster, open_image
from r2mm.errors import UserError

_IDENTITY = (1, 0, 0, 0, 1, 0)


class Layer:
    def __init__(self, path: str, names: list[str], outlines: list, crs: str | None, is_qupath: bool) -> None:
        self.path, self.names, self.crs, self.is_qupath = path, names, crs, is_qupath
        self.points = np.concatenate([np.empty((0, 2)), *outlines])
        self.starts = np.cumsum([0, *map(len, outlines)])

    def on_map(self, place: Georeference) -> Iterator[np.ndarray]:
        """The points in pixels, by each system that they may be in. Few files that name none keep to RFC 7946."""
        could_be_degrees = (np.abs(self.points) <= (360, 90)).all()
        for crs in [self.crs] if self.crs else [LONLAT, None] if could_be_degrees else [None]:
            try:
                with np.errstate(invalid="ignore"):
                    points = place.to_pixels(self.points, crs)
            except UserError as error:
                raise UserError(f"{self.path}: {error}") from None
            yield points

    def bounds(self, points: np.ndarray) -> np.ndarray:
        """(n, 2, 2): each outline's lowest and highest x and y."""
        return np.stack([end.reduceat(points, self.starts[:-1]) for end in (np.minimum, np.maximum)], 1)

    def boxes_on(self, image: Raster) -> list[Box]:
        """By the first reading in which the objects lie on the image, and are larger than specks."""
        if not self.names:
            return []
        on_map = [*self.on_map(image.georeference)] if image.georeference else []
        # A GIS shows an image with no place below the x axis.
        in_pixels = [self.points] if image.georeference else [self.points, self.points * (1, -1)]
        readings = on_map if self.crs and on_map else in_pixels + on_map if self.is_qupath else on_map + in_pixels
        for points in readings:
            bounds = self.bounds(points)
            seen = np.diff(bounds.clip(0, (image.width, image.height)), axis=1)[:, 0]
            is_seen = (seen > 0).all(1)
            if is_seen.any() and np.median(seen[is_seen].max(1)) > 0.5:
                return [
                    self.box(index, points[self.starts[index] : self.starts[index + 1]]) for index in range(len(seen))
                ]
        cause = "on the map or in pixels" if on_map else "in pixels, and the image has no map coordinates"
        raise UserError(f"{self.path}: its features do not lie on {image.name}, {cause}")

    def box(self, index: int, pixels: np.ndarray) -> Box:
        return Box.around(self.names[index], pixels.ravel().tolist())


class Maps:
    """The georeferenced ones among some images, by coordinate system."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.images: dict[str | None, list[tuple[str, Georeference, np.ndarray]]] = defaultdict(list)
        footprints = defaultdict(list)
        for path in paths:
            if place := (image := open_image(path)).georeference:
                size = np.array([image.width, image.height])
                corners = Georeference(place.transform, None).to_lonlat(size * [[0, 0], [1, 0], [1, 1], [0, 1]])
                self.images[place.crs].append((path, place, size))
                footprints[place.crs].append([corners.min(0), corners.max(0)])
        self.footprints = {crs: np.array(bounds) for crs, bounds in footprints.items()}

    def boxes_of(self, layer: Layer) -> dict[str, list[Box]]:
        """For each image that the layer covers, the boxes that reach into it."""
        found: dict[str, list[Box]] = {}
        for crs in self.images if layer.names else ():
            readings = (dict(self._cut(layer, points, crs)) for points in layer.on_map(Georeference(_IDENTITY, crs)))
            found |= next((cut for cut in readings if any(cut.values())), {})
        return found

    def _cut(self, layer: Layer, points: np.ndarray, crs: str | None) -> Iterator[tuple[str, list[Box]]]:
        if not np.isfinite(points).all():
            return
        bounds, extent = layer.bounds(points), np.array([points.min(0), points.max(0)])
        order = np.argsort(bounds[:, 0, 0])  # so that each tile looks only at the objects in its column
        lefts, widest = bounds[order, 0, 0], np.ptp(bounds[..., 0], axis=1).max()
        for number in np.flatnonzero(_overlap(self.footprints[crs], extent)):
            (path, place, size), footprint = self.images[crs][number], self.footprints[crs][number]
            column = order[slice(*np.searchsorted(lefts, footprint[:, 0] - (widest, 0)))]
            boxes, is_covered = [], _overlap(np.array([[footprint.mean(0)] * 2]), extent)[0]
            for index in np.sort(column[_overlap(bounds[column], footprint)]):
                pixels = place.to_pixels(points[layer.starts[index] : layer.starts[index + 1]])
                seen = np.ptp(pixels.clip(0, size), axis=0)
                if seen.min() > 0.5:
                    boxes.append(layer.box(index, pixels))
                    is_covered |= seen.prod() * 2 > np.ptp(pixels, axis=0).prod()  # not a neighbour's overhang
            if is_covered:
                yield path, boxes


def _overlap(bounds: np.ndarray, window: np.ndarray) -> np.ndarray:
    return ((bounds[:, 0] < window[1]) & (bounds[:, 1] > window[0])).all(1)
