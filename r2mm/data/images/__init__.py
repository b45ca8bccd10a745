"""Images: a `Raster` gives a file's or an array's raw values, and a `View` gives them as a model sees them."""

from r2mm.data.images.files import IMAGE_SUFFIXES, is_image, list_files, list_images, write_image
from r2mm.data.images.georeference import LONLAT, Georeference
from r2mm.data.images.measuring import measure_bands
from r2mm.data.images.opening import check_image, open_image
from r2mm.data.images.pictures import picture, read_image
from r2mm.data.images.raster import MAX_PIXELS, Raster, Window
from r2mm.data.images.view import View

__all__ = [
    "IMAGE_SUFFIXES",
    "LONLAT",
    "MAX_PIXELS",
    "Georeference",
    "Raster",
    "View",
    "Window",
    "check_image",
    "is_image",
    "list_files",
    "list_images",
    "measure_bands",
    "open_image",
    "picture",
    "read_image",
    "write_image",
]
