"""What ``r2mm predict`` finds in a file or a folder: one item for each image, plane of a stack, or frame."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from r2mm.data.images import Raster, is_image, list_files, open_image
from r2mm.data.results import without_results
from r2mm.errors import UserError

# Labels, notes and sidecars. Any other file that we leave out may hold pictures, so it is named.
_NOT_PICTURES = (
    *(".txt", ".json", ".geojson", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".names", ".labels", ".cache"),
    *(".md", ".html", ".log", ".py", ".ini", ".db", ".tfw", ".jgw", ".pgw", ".wld", ".prj", ".ovr", ".msk"),
)


@dataclass(frozen=True)
class Item:
    """One input of the model. Its ``name`` is its file's path within the input, or ``frame 3``."""

    name: str
    path: Path
    raster: Raster
    plane: dict[str, int] = field(default_factory=dict)
    projection: str | None = None
    frame: int | None = None

    @property
    def part(self) -> str:
        """Of a stack, such as ``t0_z3`` or ``max``."""
        return self.projection or "_".join(f"{axis}{index}" for axis, index in self.plane.items())

    @property
    def is_whole_file(self) -> bool:
        return self.frame is None and not self.part

    @property
    def file_name(self) -> str:
        """Its name as a file of its own. Frames are numbered as in CVAT."""
        if self.frame is not None:
            return f"frame_{self.frame:06}.jpg"
        return f"{PurePosixPath(self.name).with_suffix('')}_{self.part}.tif" if self.part else self.name


@dataclass(frozen=True)
class Failure:
    name: str
    error: UserError


class Stills:
    """An image or a folder of images.

    Args:
        projection: How a stack becomes one image. By default each plane is one.
    """

    def __init__(self, source: Path, projection: str | None) -> None:
        self.projection, self.unread = projection, []
        self.root, self.paths = source.parent, [str(source)]
        if source.is_dir():
            files = without_results(list(list_files(source)))
            self.root, self.paths = source, list(filter(is_image, files))
            self.unread = [Path(path) for path in files if not (is_image(path) or path.lower().endswith(_NOT_PICTURES))]
        self.length = len(self.paths)

    def __iter__(self) -> Iterator[Item | Failure]:
        for path in map(Path, self.paths):
            name = path.relative_to(self.root).as_posix()
            try:
                yield from self._items(name, path, open_image(path))
            except UserError as error:
                yield Failure(name, error)

    def _items(self, name: str, path: Path, raster: Raster) -> Iterator[Item]:
        if len(raster.planes) == 1:
            yield Item(name, path, raster)
        elif self.projection:
            yield Item(name, path, raster.projection(self.projection), projection=self.projection)
        else:
            self.length += len(raster.planes) - 1
            for index, plane in enumerate(raster.planes):
                yield Item(name, path, raster.plane(index), plane)
